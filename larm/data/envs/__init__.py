"""Environments turn a model's reply into a verdict and a reward."""
