"""Code and repository tasks, their flags and their deduplication."""
