"""Rigid and affine alignment of one pair."""
