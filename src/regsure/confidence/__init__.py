"""How far to trust a linear registration."""
