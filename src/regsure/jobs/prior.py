"""The command ``learn-prior``, which takes its pairs as one flat list."""

from __future__ import annotations

from collections.abc import Sequence

from ..api.options import validate_options
from ..api.priors import learn_prior
from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..files.image_files import ImageSource
from ..results.prior import Prior


@validate_options
def learn_prior_from_list(images: Sequence[ImageSource], *, progress: ProgressCallback | None = None) -> Prior:
    """Learn the joint intensity density of aligned pairs, for the metrics mla and kl.

    Parameters
    ----------
    images : sequence of images
        Aligned pairs, as FIXED MOVING [FIXED MOVING ...].
    """
    if len(images) % 2:
        raise InputError(f"{len(images)} images were given, which is not whole pairs. Give FIXED MOVING for each pair.")
    return learn_prior(zip(images[::2], images[1::2], strict=True), progress=progress)
