"""Loads the images, masks and initial transforms that pairs, groups and series share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..core.parallel import map_in_threads
from ..core.statistics import compute_geometric_mean
from ..files.image_files import ImageSource, is_image_source, read_image, read_raw_image
from ..files.point_files import PointList, PointSource, read_points
from ..files.transforms.reading import TransformSource, read_transform
from ..images.grid import MIN_AXIS_LENGTH, build_homogeneous_matrix
from ..images.volume import Volume, prepare_volume
from ..linear.landmarks import fit_landmark_pose
from ..results.pair import PairImages, PairOutputConfig
from ..transforms.matrices import extract_inverse_matrix, extract_matrix, find_nearest_rotation

type PairedPoints = tuple[PointSource, PointSource]
"""The same points in the fixed and in the moving image, in the same order."""


def list_sources(sources: object) -> list[Any]:
    """Return ``sources`` as a list. One image or dictionary becomes a list of one; a stack of arrays is split."""
    if isinstance(sources, np.ndarray):
        return [sources] if sources.ndim < 3 else list(sources)
    if is_image_source(sources) or isinstance(sources, Mapping) or not isinstance(sources, Iterable):
        return [sources]
    return list(sources)


def load_volume(
    source: ImageSource, name: str, mask: ImageSource | None = None, *, dimension: int | None = None
) -> Volume:
    """Read one image with its mask, and prepare it for registration.

    Parameters
    ----------
    source : image or path
        A 2D or 3D image.
    name : str
        What error messages call it, such as ``"fixed image"``.
    mask : image or path, optional
        Only its non-zero voxels are compared. It may be on any grid.
    dimension : int, optional
        With 2, a single slice that is stored as 3D becomes 2D.
    """
    image = read_image(source, name)
    if dimension is not None:
        image = reduce_dimension(image, dimension, name)
    validate_image_size(image, name)
    return prepare_volume(image, name, None if mask is None else read_mask(mask, image, f"mask of the {name}"))


def validate_image_size(image: sitk.Image, name: str) -> None:
    """Raise `InputError` unless ``image`` has two axes that are long enough to give a gradient."""
    if sum(length >= MIN_AXIS_LENGTH for length in image.GetSize()) < 2:
        raise InputError(
            f"The {name} has size {image.GetSize()}. It needs {MIN_AXIS_LENGTH} voxels or more along two axes."
        )


def read_mask(source: ImageSource, image: sitk.Image, name: str) -> sitk.Image:
    """Read a mask of ``image``, from any grid."""
    return fit_to_image(read_image(source, name), image, name, has_geometry=not isinstance(source, np.ndarray))


def fit_to_image(mask: sitk.Image, image: sitk.Image, name: str, has_geometry: bool) -> sitk.Image:
    """Give ``mask`` the dimension of ``image`` and, if it has the same size and no geometry of its own, its grid."""
    mask = reduce_dimension(mask, image.GetDimension(), name)
    if not has_geometry and mask.GetSize() == image.GetSize():
        mask.CopyInformation(image)
    return mask


def reduce_dimension(image: sitk.Image, dimension: int, name: str) -> sitk.Image:
    """Return ``image`` with at most ``dimension`` axes. Only axes of length 1 can be dropped."""
    if image.GetDimension() <= dimension:
        return image
    if max(image.GetSize()[dimension:]) > 1:
        raise InputError(f"The {name} is 3D ({image.GetDepth()} slices) where a 2D one is needed. Extract one slice.")
    return image[(slice(None),) * dimension + (0,) * (image.GetDimension() - dimension)]


@dataclass(frozen=True, eq=False)
class LoadedPair:
    """The images of a pair, and their volumes for registration."""

    images: PairImages
    fixed: Volume
    moving: Volume

    @property
    def voxel_size(self) -> float:
        """The geometric mean of the spacing of the coarser image in mm, without axes that are too short to move on."""
        spacings = (
            grid.spacing[np.array(grid.shape) >= MIN_AXIS_LENGTH] for grid in (self.fixed.grid, self.moving.grid)
        )
        return max(compute_geometric_mean(spacing) for spacing in spacings)

    def build_output_config(
        self, targets: PointSource | None, level: float, interpolation: str | None, transform_only: bool
    ) -> PairOutputConfig:
        """Read ``targets``, and collect the options that select this pair's outputs."""
        points = (
            None if targets is None else read_points(targets, "targets", self.fixed.grid.dimension, self.fixed.grid)
        )
        return PairOutputConfig(level=level, targets=points, interpolation=interpolation, transform_only=transform_only)


def load_pair(
    fixed: ImageSource,
    moving: ImageSource,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
) -> LoadedPair:
    """Load two images of one dimension. Beside a 2D image, a single slice that is stored as 3D becomes 2D."""
    names = ("fixed image", "moving image")
    stored_images = map_in_threads(lambda item: read_raw_image(*item), list(zip((fixed, moving), names, strict=True)))
    images = [read_image(image, name) for image, name in zip(stored_images, names, strict=True)]
    dimension = min(image.GetDimension() for image in images)
    fixed_image, moving_image = (
        reduce_dimension(image, dimension, name) for image, name in zip(images, names, strict=True)
    )
    return LoadedPair(
        PairImages(fixed_image, moving_image, reduce_dimension(stored_images[1], dimension, names[1])),
        load_volume(fixed_image, names[0], fixed_mask),
        load_volume(moving_image, names[1], moving_mask),
    )


def read_paired_points(source: PairedPoints, name: str, pair: LoadedPair) -> tuple[PointList, PointList]:
    """Read corresponding points in the fixed and the moving image of ``pair``."""
    if source[0] is None or source[1] is None:
        raise InputError(f"The {name} were given for only one image. Give both the fixed and the moving {name}.")
    fixed_points = read_points(source[0], f"fixed {name}", pair.fixed.grid.dimension, pair.fixed.grid)
    moving_points = read_points(source[1], f"moving {name}", pair.fixed.grid.dimension, pair.moving.grid)
    if len(fixed_points.labels) != len(moving_points.labels):
        raise InputError(
            f"There are {len(fixed_points.labels)} fixed and {len(moving_points.labels)} moving {name}. "
            "Give the same points, in the same order."
        )
    return fixed_points, moving_points


def resolve_initial_matrix(
    initial: TransformSource | None, landmarks: PairedPoints | None, pair: LoadedPair, model: str
) -> np.ndarray | None:
    """Return the homogeneous matrix that a registration starts from, or ``None`` if it has to search for one."""
    if landmarks is not None:
        if initial is not None:
            raise InputError("Both `initial` and `landmarks` were given. Give one of them.")
        fixed_points, moving_points = read_paired_points(landmarks, "landmarks", pair)
        return fit_landmark_pose(fixed_points.positions, moving_points.positions)
    if initial is None:
        return None
    grid = pair.fixed.grid
    transform = read_transform(initial, "initial transform", fixed=grid, moving=pair.moving.grid)
    if not transform.IsLinear() or transform.GetDimension() != grid.dimension:
        raise InputError(
            f"The initial transform is not a linear {grid.dimension}D transform. Give a rigid or affine one."
        )
    extract_inverse_matrix(transform)  # Raises InputError for a singular matrix.
    matrix = extract_matrix(transform)
    if model == "affine":
        return matrix
    if np.linalg.det(matrix) < 0:
        raise InputError("The initial transform mirrors the image, which a rigid one cannot. Use the affine model.")
    rotation = find_nearest_rotation(matrix[:-1, :-1])
    return build_homogeneous_matrix(rotation, (matrix[:-1, :-1] - rotation) @ grid.centre + matrix[:-1, -1])
