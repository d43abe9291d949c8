"""Discovery of plugins, construction from specs, and validation."""
