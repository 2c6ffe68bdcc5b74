"""Chains of transforms, in the order in which a fixed point passes through them, with any step inverted."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from ..images.grid import Grid, build_homogeneous_matrix
from .displacement_field import DisplacementField, build_axis_aligned_grid
from .inversion import MAX_INVERSE_NODE_COUNT, invert_field_densely, unmap_points
from .matrices import (
    build_field_transform,
    build_linear_transform,
    extract_inverse_matrix,
    extract_matrix,
    map_grid,
    map_points,
)

# The error of linear interpolation between these samples is 1 / (8 * 6²) of the coefficients' second difference.
SAMPLES_PER_KNOT_INTERVAL = 6


@dataclass(frozen=True)
class ChainStep:
    """One step of a chain: ``transform``, or its inverse if ``is_inverted``."""

    transform: sitk.Transform
    is_inverted: bool = False


class FrameTransforms(tuple[sitk.Transform, ...]):
    """One transform for each frame of a series. Any other list of transforms is a chain.

    Examples
    --------
    >>> shifts = regsure.FrameTransforms(sitk.TranslationTransform(3, (index, 0, 0)) for index in range(2))
    >>> regsure.apply_to_image(shifts, ["fixed.nii.gz", "moving.nii.gz"]).GetSize()[3]
    2
    """

    __slots__ = ()


def list_steps(transform: sitk.Transform) -> list[ChainStep]:
    """List the parts of ``transform`` that are not composite. ITK applies a composite's last part first."""
    transform = transform.Downcast()
    if not isinstance(transform, sitk.CompositeTransform):
        return [ChainStep(transform)]
    indices = reversed(range(transform.GetNumberOfTransforms()))
    return [step for index in indices for step in list_steps(transform.GetNthTransform(index))]


def invert_steps(steps: Sequence[ChainStep]) -> list[ChainStep]:
    """Return the chain of the inverse mapping. Nothing is computed until the chain is used."""
    return [ChainStep(step.transform, not step.is_inverted) for step in reversed(steps)]


def get_chain_dimension(steps: Sequence[ChainStep]) -> int:
    """Return the dimension that all ``steps`` share."""
    dimensions = [step.transform.GetDimension() for step in steps]
    if len(set(dimensions)) > 1:
        raise InputError(
            f"The steps of the chain have the dimensions {dimensions}. Give only 2D or only 3D transforms."
        )
    return int(dimensions[0])


def map_points_through_chain(steps: Sequence[ChainStep], points: np.ndarray) -> np.ndarray:
    """Map ``points``, shape (d, n), in LPS mm. An inverted step is solved at each point, without a sampled inverse."""
    for step in steps:
        points = unmap_points(step.transform, points) if step.is_inverted else map_points(step.transform, points)
    return points


def compose_steps(steps: Sequence[ChainStep], voxel_size: float | None = None) -> sitk.Transform:
    """Compose ``steps`` into one transform, in which adjacent linear steps are one matrix.

    Forward steps and inverted linear steps are exact. An inverted non-linear step becomes a displacement field that
    is accurate to a tenth of ``voxel_size`` (mm), which is by default half the spacing of the step's own grid.
    """
    dimension = get_chain_dimension(steps)
    if len(steps) == 1 and not steps[0].is_inverted:
        return steps[0].transform
    parts = []
    for step in steps:
        step_parts = [part.transform for part in list_steps(step.transform)]
        parts += [_invert_part(part, voxel_size) for part in reversed(step_parts)] if step.is_inverted else step_parts
    transforms: list[sitk.Transform] = []
    for is_linear, group in itertools.groupby(parts, lambda part: part.IsLinear()):
        if not is_linear:
            transforms += group
            continue
        matrix = np.eye(dimension + 1)
        for part in group:
            matrix = extract_matrix(part) @ matrix
        transforms.append(build_linear_transform(matrix))
    if len(transforms) == 1:
        return transforms[0]
    return sitk.CompositeTransform(transforms[::-1] or dimension)


def sample_displacements(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """Sample ``transform(x) - x`` at the voxel centres of ``grid``: shape (d, *grid.shape), in LPS mm."""
    return (map_grid(transform, grid) - grid.compute_voxel_centres()).reshape(grid.dimension, *grid.shape)


def _invert_part(transform: sitk.Transform, voxel_size: float | None) -> sitk.Transform:
    """Invert a transform that is not composite. A field is inverted on its own grid, which is usually coarse."""
    if transform.IsLinear():
        return build_linear_transform(extract_inverse_matrix(transform))
    if isinstance(transform, sitk.BSplineTransform):
        grid = _build_bspline_sampling_grid(transform)
        vectors = sample_displacements(transform, grid)
    else:
        image = sitk.DisplacementFieldTransform(transform).GetDisplacementField()
        grid, vectors = Grid.from_image(image), np.moveaxis(sitk.GetArrayViewFromImage(image), -1, 0)
    # The solver takes vectors in mm along the array's axes.
    vectors = np.einsum("ij,j...->i...", np.linalg.inv(grid.axes), vectors, order="C").astype(np.float32)
    vectors, grid = _pad_to_range(vectors, grid)
    field = DisplacementField(vectors[:, None], build_axis_aligned_grid(grid.shape, grid.spacing))
    inverse = invert_field_densely(field, voxel_size or grid.spacing.min() / 2)
    inverse_grid = grid.regrid(
        inverse.control_grid.shape, [0.0] * grid.dimension, inverse.control_grid.spacing / grid.spacing
    )
    return build_field_transform(np.einsum("ij,j...->i...", grid.axes, inverse.vectors[:, 0]), inverse_grid)


def _pad_to_range(vectors: np.ndarray, grid: Grid) -> tuple[np.ndarray, Grid]:
    """Extend a field by its border values until its grid contains the points to which the border is mapped."""
    widths = []
    for axis, length in enumerate(grid.shape):
        overhangs = np.array([-vectors[axis].take(0, axis).min(), vectors[axis].take(-1, axis).max()])
        before, after = np.ceil(overhangs / grid.spacing[axis]).clip(0, length).astype(int).tolist()
        widths.append((before, max(after, 2 - length - before)))
    vectors = np.pad(vectors, [(0, 0), *widths], mode="edge")
    return vectors, grid.regrid(vectors.shape[1:], [-before for before, _ in widths], 1)


def _build_bspline_sampling_grid(transform: sitk.BSplineTransform) -> Grid:
    """Build a grid of voxels that tile the domain in which ``transform`` is defined."""
    mesh_size = np.array(transform.GetTransformDomainMeshSize())
    max_density = (MAX_INVERSE_NODE_COUNT / mesh_size.prod()) ** (1 / len(mesh_size))
    size = np.ceil(mesh_size * min(SAMPLES_PER_KNOT_INTERVAL, max_density)).astype(int)
    direction = np.reshape(transform.GetTransformDomainDirection(), (len(size), -1))
    axes = direction * transform.GetTransformDomainPhysicalDimensions() / size
    origin = transform.GetTransformDomainOrigin() + axes.sum(axis=1) / 2
    return Grid(tuple(size[::-1].tolist()), build_homogeneous_matrix(axes[:, ::-1], origin))
