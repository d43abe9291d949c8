"""Parsing, templating and redaction of text."""
