"""The environments in which a policy works on a task."""
