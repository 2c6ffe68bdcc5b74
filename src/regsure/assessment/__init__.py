"""Scores for any registration: generalised overlap from labels, and model quality without labels."""
