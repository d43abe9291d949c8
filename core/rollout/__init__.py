"""One episode: the loop, candidate selection, the caches and the ledger."""
