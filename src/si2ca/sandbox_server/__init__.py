"""The HTTP server of `si2ca serve sandbox`."""
