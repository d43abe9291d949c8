"""Estimates the value of strategies from logged turns, without calling a model."""
