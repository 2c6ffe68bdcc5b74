"""Similarity metrics and the image features that they compare."""
