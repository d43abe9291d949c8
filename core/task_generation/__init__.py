"""Validates tasks by execution, and generates tasks from datasets and from repositories."""
