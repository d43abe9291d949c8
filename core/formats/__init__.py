"""File formats for exporting and importing episodes."""
