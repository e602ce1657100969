"""Train language models to write code that passes tests."""

__version__ = "0.1.0"
