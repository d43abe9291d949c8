"""The built-in plugins, which register through the same hooks as third-party ones."""
