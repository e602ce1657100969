"""Runs a solution against its tests in two confined processes. See docs/sandbox.md."""
