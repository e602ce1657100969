"""The kernel's guards around a process that runs untrusted code."""
