"""The strategy search algorithm. Its entry point is `runner.run_search`."""
