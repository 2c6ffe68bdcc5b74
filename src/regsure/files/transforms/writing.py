"""A transform as the files of another tool."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ...core.errors import InputError
from ...images.grid import Grid
from ...transforms.chain import ChainStep, compose_steps, list_steps, sample_displacements
from ..file_writer import FileContent
from .elastix import format_elastix_parameters
from .fsl import encode_fsl_warp, format_fsl_matrix

OUTPUT_FORMATS = ("itk", "displacement-field", "elastix", "fsl")
NIFTI_SUFFIXES = (".nii.gz", ".nii")
FIELD_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".mha")


def encode_transform(
    transform: sitk.Transform, path: Path, format: str | None, fixed_grid: Grid | None, moving_grid: Grid | None
) -> dict[Path, FileContent]:
    """Return the content of ``path`` and, before it, of any file to which it refers.

    Without ``format``, the suffix of an image selects a displacement field and any other suffix selects ITK.
    """
    for side, grid in (("fixed", fixed_grid), ("moving", moving_grid)):
        if grid is not None and grid.dimension != transform.GetDimension():
            raise InputError(
                f"The {side} image is {grid.dimension}D and the transform {transform.GetDimension()}D. Give an image "
                "of the transform's dimension."
            )
    format = format or ("displacement-field" if path.name.endswith(FIELD_SUFFIXES) else "itk")
    if format == "itk":
        # A MATLAB file holds one linear transform, and no format holds nested composite transforms.
        _validate_suffix(path, (".tfm", ".h5", ".txt", ".mat") if transform.IsLinear() else (".h5", ".tfm"), format)
        return {path: compose_steps(list_steps(transform) or [ChainStep(transform)])}
    if format == "displacement-field":
        _validate_suffix(path, FIELD_SUFFIXES, format)
        return {path: _sample_field(transform, fixed_grid)}
    if format == "elastix":
        return _encode_elastix(transform, path, fixed_grid)
    return {path: _encode_fsl(transform, path, fixed_grid, moving_grid)}


def _encode_elastix(transform: sitk.Transform, path: Path, fixed_grid: Grid | None) -> dict[Path, FileContent]:
    _validate_suffix(path, (".txt",), "elastix")
    if transform.IsLinear():
        return {path: format_elastix_parameters(transform, transform.GetDimension(), fixed_grid)}
    field = _sample_field(transform, fixed_grid)
    field_path = path.absolute().with_suffix(".field.nrrd")  # transformix resolves a relative path against its own.
    parameters = format_elastix_parameters(field_path, transform.GetDimension(), Grid.from_image(field))
    return {field_path: field, path: parameters}


def _encode_fsl(
    transform: sitk.Transform, path: Path, fixed_grid: Grid | None, moving_grid: Grid | None
) -> FileContent:
    if fixed_grid is None or moving_grid is None or transform.GetDimension() != 3:
        raise InputError(
            "The format 'fsl' is relative to the voxel grids of two 3D images. Give both `fixed` (--fixed) and "
            "`moving` (--moving)."
        )
    if transform.IsLinear() and not path.name.endswith(FIELD_SUFFIXES):
        return format_fsl_matrix(transform, fixed_grid, moving_grid)
    _validate_suffix(path, NIFTI_SUFFIXES, "fsl")
    content = encode_fsl_warp(transform, fixed_grid, moving_grid)
    return gzip.compress(content, compresslevel=1, mtime=0) if path.suffix == ".gz" else content


def _sample_field(transform: sitk.Transform, fixed_grid: Grid | None) -> sitk.Image:
    """Sample the displacements on ``fixed_grid`` or, by default, on the grid of the field that is applied first."""
    if fixed_grid is None:
        steps = list_steps(transform)
        if not steps or not isinstance(steps[0].transform, sitk.DisplacementFieldTransform):
            raise InputError("A displacement field is sampled on the fixed image's grid. Give `fixed` (--fixed).")
        fixed_grid = Grid.from_image(steps[0].transform.GetDisplacementField())
    return fixed_grid.create_image(np.moveaxis(sample_displacements(transform, fixed_grid), 0, -1).astype(np.float32))


def _validate_suffix(path: Path, suffixes: tuple[str, ...], format: str) -> None:
    if not path.name.endswith(suffixes):
        raise InputError(
            f"The output ({path}) cannot hold this transform in the format {format!r}. End its name in "
            f"{' or '.join(suffixes)}, or choose another `format`."
        )
