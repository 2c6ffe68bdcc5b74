"""``learn_prior``: the joint intensity density of aligned pairs, for the metrics ``mla`` and ``kl``."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..files.image_files import ImageSource
from ..linear.edge_agreement import compute_edge_agreement
from ..linear.image_pair import ImagePair, LinearConfig
from ..metrics.histogram import PRIOR_BINS, estimate_joint_density
from ..metrics.sampling import sample_image
from ..results.prior import Prior
from .inputs import load_volume
from .options import validate_options

MIN_EDGE_AGREEMENT = 0.15  # A correlation. Unrelated images stayed below it in the rigid benchmarks.
MAX_SAMPLE_COUNT = 100_000  # Per pair: about 40 for each of the 48 × 48 bins.


@validate_options
def learn_prior(pairs: Iterable[tuple[ImageSource, ImageSource]], *, progress: ProgressCallback | None = None) -> Prior:
    """Learn the joint intensity density of aligned pairs, for the metrics mla and kl.

    Parameters
    ----------
    pairs : iterable of (fixed, moving)
        Images, arrays or paths that are already aligned in physical space.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    Prior
        The mean of the pairs' densities.

    Examples
    --------
    >>> regsure.learn_prior([("fixed.nii.gz", "fixed.nii.gz")]).density.shape
    (48, 48)
    """
    pairs, progress_range = list(pairs), Progress(progress)
    if not pairs:
        raise InputError("`pairs` is empty. Give at least one aligned fixed and moving image to learn a prior from.")
    density_sum = np.zeros((PRIOR_BINS.count, PRIOR_BINS.count))
    for index, (fixed, moving) in enumerate(pairs):
        progress_range(index / len(pairs), f"Reading pair {index + 1}")
        density_sum += _estimate_pair_density(fixed, moving, f"pair {index + 1}")
    progress_range(1, "Done")
    return Prior(density=density_sum / len(pairs), pairs=len(pairs))


def _estimate_pair_density(fixed: ImageSource, moving: ImageSource, name: str) -> np.ndarray:
    fixed_volume = load_volume(fixed, f"fixed image of {name}")
    moving_volume = load_volume(moving, f"moving image of {name}")
    if fixed_volume.grid.dimension != moving_volume.grid.dimension:
        raise InputError(f"One image of {name} is 2D and the other 3D. Give two of the same dimension.")
    pair = ImagePair.from_volumes(fixed_volume, moving_volume, LinearConfig())
    identity, spacing = np.eye(fixed_volume.grid.dimension + 1), pair.finest_spacing
    agreement = max(compute_edge_agreement(pair, scale * spacing, identity).value for scale in (1, 2))
    if agreement < MIN_EDGE_AGREEMENT:
        raise InputError(
            f"The images of {name} are not aligned (edge agreement {agreement:.2f}, minimum {MIN_EDGE_AGREEMENT}). "
            "Register them first."
        )
    samples = pair.draw_samples(spacing, identity, MAX_SAMPLE_COUNT)
    intensities = samples.fixed.intensity, sample_image(pair.moving.get_level(spacing), samples.points).intensity
    bin_indices = np.array([PRIOR_BINS.locate(values)[0] for values in intensities])
    return estimate_joint_density(bin_indices, PRIOR_BINS.count)
