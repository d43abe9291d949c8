"""Resolve rates, confidence intervals and summaries of outcomes."""
