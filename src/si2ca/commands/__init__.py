"""The commands as Python functions, one module each. `si2ca.cli` only parses and prints."""
