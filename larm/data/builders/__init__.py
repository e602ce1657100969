"""One builder per source of tasks."""
