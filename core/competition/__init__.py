"""Ranking of teacher models on one task set, and curricula built from their solutions."""
