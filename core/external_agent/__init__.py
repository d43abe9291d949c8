"""The turns of an agent that si2ca does not run, and of which it sees only the messages."""
