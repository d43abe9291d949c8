"""Runs episodes on a Ray cluster. Only the driver process accesses the run directory."""
