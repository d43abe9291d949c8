"""The HTTP server that the `si2ca serve` commands share."""
