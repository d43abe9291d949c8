"""The framework: plugin interfaces, the rollout loop, the run store and the verifier."""
