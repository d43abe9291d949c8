"""Runs the episodes of a search within its budget, and records their metrics."""
