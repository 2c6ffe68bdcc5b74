"""Selection of the most representative image of a set."""

import numpy as np


def find_medoid_index(feature_vectors: np.ndarray) -> int:
    """Return the index of the row of ``feature_vectors`` (n, m) with the highest mean cosine similarity."""
    unit_vectors = feature_vectors / (np.linalg.norm(feature_vectors, axis=1, keepdims=True) + 1e-9)
    return int((unit_vectors @ unit_vectors.sum(axis=0)).argmax())
