"""Tasks in which an agent modifies a repository, and their grading."""
