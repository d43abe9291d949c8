"""Many episodes in a run directory: options, plugin instances and scheduling."""
