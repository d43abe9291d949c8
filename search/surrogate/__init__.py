"""Predicts the objective of any arm, and chooses the pairs of arms to compare next."""
