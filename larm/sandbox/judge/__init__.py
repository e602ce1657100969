"""The process that holds the tests and decides each one."""
