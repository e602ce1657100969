"""Long measurements. Run each as `python -m benchmarks.<name>` from the checkout."""
