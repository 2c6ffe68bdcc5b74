"""Deformable registration of a pair: a discrete MRF search and continuous refinement, from coarse to fine."""
