"""Workers on Ray. Only `sandboxes` may be imported where Ray is not installed."""
