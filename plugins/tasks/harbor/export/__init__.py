"""Writes code tasks and repository tasks in Harbor's format."""
