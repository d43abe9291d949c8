"""Training conversations, chat templates and student checkpoints."""
