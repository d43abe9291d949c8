"""Generates the candidate arms of each search cycle."""
