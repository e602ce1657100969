"""pass@k of a model on a split."""
