"""Loading, sampling from and scoring with a causal language model."""
