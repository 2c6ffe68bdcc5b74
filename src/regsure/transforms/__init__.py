"""Transform types and their algebra: matrices, Lie groups and displacement fields."""
