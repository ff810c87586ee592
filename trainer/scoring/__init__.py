"""Scores for `eval`."""
