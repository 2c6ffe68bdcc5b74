"""``model_quality`` and ``rank_registrations``: scores of registrations of a set of images, without labels."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated

import numpy as np
import SimpleITK as sitk

from ..assessment.model_scorer import ModelScorer, TransformLoader
from ..assessment.model_scores import QualityConfig
from ..assessment.pose_normalisation import ReferenceSpace, invert_pose
from ..assessment.ranking import rank_by_specificity
from ..assessment.shuffle import DISTANCES, NEIGHBOURHOODS
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..core.task_runner import TaskRunner
from ..files.image_files import ImageSource
from ..files.names import build_display_names
from ..files.transforms.reading import TransformSource, read_transform
from ..images.volume import Volume
from ..results.quality import ModelQuality, Ranking
from ..transforms.matrices import build_linear_transform
from .inputs import list_sources, load_volume
from .label_inputs import validate_dimension
from .options import Option, validate_options

MAX_IMAGE_COUNT = 2000  # It bounds the eigendecomposition, whose time is cubic in the number of images.
MAX_CONCURRENT_FIELD_COUNT = 2  # Displacement fields that are held at one time.

# The defaults of the options, whose units `model_quality` describes.
DEFAULTS = QualityConfig(
    samples=1000,
    modes=15,
    distance="shuffle",
    radius=1.5,
    neighbourhood="sphere",
    blur=0.7,
    normalise=True,
    voxels=200_000,
    seed=0,
)

# The upper limits bound the run time.
type SampleCount = Annotated[int, Option(minimum=2, maximum=100_000)]
type ModeCount = Annotated[int, Option(minimum=1)]
type Distance = Annotated[str, Option(choices=DISTANCES)]
type Radius = Annotated[float, Option(minimum=0.01, maximum=6)]
type Neighbourhood = Annotated[str, Option(choices=NEIGHBOURHOODS)]
type Blur = Annotated[float, Option(minimum=0, maximum=10)]
type Normalise = Annotated[bool, Option(flag="keep_intensities")]
type NonNegativeInteger = Annotated[int, Option(minimum=0)]


@validate_options
def model_quality(
    images: Sequence[ImageSource],
    transforms: Sequence[TransformSource],
    template: ImageSource,
    *,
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
) -> ModelQuality:
    """Score a registration of a set of images without labels, by the appearance model that it gives.

    The scores are the specificity and generalisation of Schestowitz and others. Lower is better.

    Parameters
    ----------
    images : sequence of images, arrays or paths
        Two or more original images of one contrast, 2D or 3D, on any grids.
    transforms : sequence of SimpleITK.Transform or paths
        For each image, from points of the template to points of the image.
    template : image, array or path
        It gives the grid and, by its foreground, the region that is scored.
    mask : image, array or path, optional
        The region to score, in the template's space; by default its foreground.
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
        Scale each image to unit standard deviation. Turn it off for calibrated images such as CT.
    voxels : int or None
        The approximate largest number of scored voxels; 0 scores all. So does ``None``.
    seed : int
        The seed of the random draws.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` cancels.

    Returns
    -------
    ModelQuality

    Examples
    --------
    >>> images = ["fixed.nii.gz", "moving.nii.gz"]
    >>> transforms = [regsure.register_rigid(images[0], image).transform for image in images]
    >>> regsure.model_quality(images, transforms, images[0], samples=10).specificity > 0
    True
    """
    config = QualityConfig(
        samples=samples,
        modes=modes,
        distance=distance,
        radius=radius,
        neighbourhood=neighbourhood,
        blur=blur,
        normalise=normalise,
        voxels=voxels or None,
        seed=seed,
    )
    return score_registrations(images, [transforms], [template], mask, names, config, Progress(progress))[0]


@validate_options
def rank_registrations(
    images: Sequence[ImageSource],
    registrations: Annotated[Mapping[str, Sequence[TransformSource]], Option(kind="transform")],
    template: ImageSource | Mapping[str, ImageSource],
    *,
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
) -> Ranking:
    """Rank registrations of one set of images by `model_quality`, on the same voxels and with the same random draws.

    Parameters
    ----------
    images : sequence of images, arrays or paths
        Two or more original images of one contrast.
    registrations : dict of str to sequence of transforms
        Under each name, one transform for each image, from points of the template to points of the image.
    template : image, array, path or dict
        One template, or one under each name. The first then gives the grid and the space of ``mask``.
    mask, names, samples, modes, distance, radius, neighbourhood, blur, normalise, voxels, seed, progress
        As in `model_quality`.

    Returns
    -------
    Ranking

    Examples
    --------
    >>> import SimpleITK as sitk
    >>> images = ["fixed.nii.gz", "moving.nii.gz"]
    >>> rigid = [regsure.register_rigid(images[0], image).transform for image in images]
    >>> registrations = {"rigid": rigid, "none": [sitk.Transform()] * 2}
    >>> len(regsure.rank_registrations(images, registrations, images[0], samples=10).rows)
    2
    """
    if not isinstance(registrations, Mapping) or not registrations:
        raise InputError("`registrations` has nothing to rank. Give a dictionary of names and lists of transforms.")
    if isinstance(template, Mapping) and set(template) != set(registrations):
        raise InputError(
            f"`template` has the names {list(template)}, and `registrations` has {list(registrations)}. Give a "
            "template for each registration."
        )
    config = QualityConfig(
        samples=samples,
        modes=modes,
        distance=distance,
        radius=radius,
        neighbourhood=neighbourhood,
        blur=blur,
        normalise=normalise,
        voxels=voxels or None,
        seed=seed,
    )
    templates = [template[name] if isinstance(template, Mapping) else template for name in registrations]
    scores = score_registrations(
        images, list(registrations.values()), templates, mask, names, config, Progress(progress)
    )
    rows = rank_by_specificity(dict(zip(map(str, registrations), scores, strict=True)))
    return Ranking(rows=rows, findings=scores[0].findings)


def score_registrations(
    images: Sequence[ImageSource],
    registrations: Sequence[Sequence[TransformSource]],
    templates: Sequence[ImageSource],
    mask: ImageSource | None,
    names: Sequence[str] | None,
    config: QualityConfig,
    progress: Progress,
) -> list[ModelQuality]:
    """Score each registration, with its template, in the space of the first template."""
    if not isinstance(images, Sequence) or isinstance(images, str):
        images = list_sources(images)
    _validate_counts(len(images), registrations)
    image_names = build_display_names(images, names)
    progress(0, "Reading the template")
    space = ReferenceSpace.from_template(load_volume(templates[0], "template", mask), len(images))
    dimension = space.grid.dimension

    def load_image(index: int) -> Volume:
        volume = load_volume(images[index], name := f"image {image_names[index]}", dimension=dimension)
        validate_dimension(volume.grid.dimension, name, dimension, "the template")
        return volume

    def load_transform(
        sources: Sequence[TransformSource], template: ImageSource, start: sitk.Transform | None, index: int
    ) -> sitk.Transform:
        name = f"transform of {image_names[index]}"
        transform = read_transform(sources[index], name, fixed=template, moving=images[index])
        validate_dimension(transform.GetDimension(), name, dimension, "the template")
        return transform if start is None else sitk.CompositeTransform([transform, start])

    def fit_poses(loader: TransformLoader, pose_space: ReferenceSpace) -> np.ndarray:
        runner = TaskRunner(max_pending_count=MAX_CONCURRENT_FIELD_COUNT, use_threads=True)
        indices, pose_progress = range(len(images)), progress.create_subrange(0, 0)
        poses = runner.map_items(
            lambda index: pose_space.fit_pose(loader(index)), indices, pose_progress, "Fitting poses"
        )
        return np.array(list(poses))

    loaders: list[TransformLoader] = []
    poses: list[np.ndarray] = []
    for sources, template in zip(registrations, templates, strict=True):
        loader = partial(load_transform, sources, template, None)
        if template is not templates[0]:
            # Each image has a pose in both templates' spaces, and their mean difference relates the two spaces.
            other_space = ReferenceSpace.from_template(load_volume(template, "template"), len(images))
            validate_dimension(other_space.grid.dimension, "other template", dimension, "the first")
            pose_pairs = zip(fit_poses(loader, other_space), poses[0], strict=True)
            index_matrix = np.mean([invert_pose(other_pose) @ pose for other_pose, pose in pose_pairs], axis=0)
            start = build_linear_transform(other_space.grid.to_physical @ index_matrix @ space.grid.to_index)
            loader = partial(load_transform, sources, template, start)
        loaders.append(loader)
        poses.append(fit_poses(loader, space))
    mean_poses = np.mean(poses, axis=0)
    scorer = ModelScorer(image_names, load_image, space, mean_poses, config, progress.create_subrange(0, 0.1))
    bounds = np.linspace(0.1, 1, len(loaders) + 1).tolist()
    results = [
        ModelQuality(**vars(scorer.score_registration(loader, progress.create_subrange(*bounds[index : index + 2]))))
        for index, loader in enumerate(loaders)
    ]
    progress(1, "Scored the model")
    return results


def _validate_counts(image_count: int, registrations: Sequence[Sequence[TransformSource]]) -> None:
    if not 2 <= image_count <= MAX_IMAGE_COUNT:
        raise InputError(f"`images` needs 2 to {MAX_IMAGE_COUNT} images, and has {image_count}. Give a list of them.")
    for transforms in registrations:
        transform_count = 1 if isinstance(transforms, str | os.PathLike | sitk.Transform) else len(transforms)
        if transform_count != image_count:
            raise InputError(
                f"There are {transform_count} transforms for {image_count} images. Give one for each image, in the "
                "same order."
            )
