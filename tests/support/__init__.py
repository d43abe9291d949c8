"""Fixtures, scripted models and mock servers that the tests share."""
