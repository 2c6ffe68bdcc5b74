"""The command ``quality``, which takes one or several registrations as one flat list of transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ..api.options import validate_options
from ..api.quality import (
    DEFAULTS,
    Blur,
    Distance,
    ModeCount,
    Neighbourhood,
    NonNegativeInteger,
    Normalise,
    Radius,
    SampleCount,
    model_quality,
    rank_registrations,
)
from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..files.image_files import ImageSource
from ..files.names import build_display_names
from ..files.transforms.reading import TransformSource
from ..results.quality import ModelQuality, Ranking


@validate_options
def score_or_rank_registrations(
    images: Sequence[ImageSource],
    *,
    transforms: Sequence[TransformSource],
    template: Sequence[ImageSource],
    registrations: Sequence[str] | None = None,
    mask: ImageSource | None = None,
    names: Sequence[str] | None = None,
    samples: SampleCount = DEFAULTS.samples,
    modes: ModeCount = DEFAULTS.modes,
    distance: Distance = DEFAULTS.distance,
    radius: Radius = DEFAULTS.radius,
    neighbourhood: Neighbourhood = DEFAULTS.neighbourhood,
    blur: Blur = DEFAULTS.blur,
    normalise: Normalise = DEFAULTS.normalise,
    voxels: NonNegativeInteger | None = DEFAULTS.voxels,
    seed: NonNegativeInteger = DEFAULTS.seed,
    progress: ProgressCallback | None = None,
) -> ModelQuality | Ranking:
    """Score a registration of a set of images without labels, by its appearance model; or rank several.

    Parameters
    ----------
    images : sequence of images
        The original images.
    transforms : sequence of transforms
        From the template to each image; to rank registrations, one such list after another.
    template : sequence of images
        The template, or one for each registration.
    registrations : sequence of str, optional
        Display names of the registrations.
    mask : image, optional
        The region to score, in the first template's space; by default its foreground.
    names : sequence of str, optional
        Display names of the images; by default their file names.
    samples : int
        The number of images that are drawn from the model.
    modes : int
        The largest number of modes of the model.
    distance : str
        The distance between two images.
    radius : float
        The radius of the shuffle distance, in voxels of the smallest spacing.
    neighbourhood : str
        The shape of the shuffle distance's neighbourhood.
    blur : float
        The sigma of a Gaussian that is applied to the images, in voxels.
    normalise : bool
        Scale each image to unit standard deviation.
    voxels : int or None
        The approximate largest number of scored voxels; 0 scores all.
    seed : int
        The seed of the random draws.
    """
    image_count = len(images)
    if not images or not transforms or len(transforms) % image_count:
        raise InputError(
            f"There are {len(transforms)} transforms for {image_count} images. Give one for each image, in the same "
            "order; to rank several registrations, give one such list after another."
        )
    registration_count = len(transforms) // image_count
    if len(template) not in (1, registration_count):
        raise InputError(
            f"There are {len(template)} templates for {registration_count} registrations. Give one, or one for each."
        )
    score: Callable[..., ModelQuality | Ranking]
    if registration_count == 1:
        score = partial(model_quality, images, transforms, template[0])
    else:
        transform_lists, templates = {}, {}
        for index, name in enumerate(build_display_names(range(registration_count), registrations)):
            transform_lists[name] = transforms[index * image_count : (index + 1) * image_count]
            templates[name] = template[index % len(template)]
        score = partial(rank_registrations, images, transform_lists, templates)
    return score(
        mask=mask,
        names=names,
        samples=samples,
        modes=modes,
        distance=distance,
        radius=radius,
        neighbourhood=neighbourhood,
        blur=blur,
        normalise=normalise,
        voxels=voxels,
        seed=seed,
        progress=progress,
    )
