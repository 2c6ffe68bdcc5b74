"""``read_transform``, ``write_transform`` and ``compose_transforms``: transforms to and from other tools."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import SimpleITK as sitk

from ..core.errors import InputError
from ..files.image_files import ImageSource
from ..files.paths import PathLike
from ..files.result_directory import check_output_file, write_single_file
from ..files.transforms import reading
from ..files.transforms.reading import INPUT_FORMATS, TransformSource, read_chains, read_spatial_grid
from ..files.transforms.text_matrix import could_be_fsl_matrix
from ..files.transforms.writing import OUTPUT_FORMATS, encode_transform
from ..transforms.chain import FrameTransforms, compose_steps, invert_steps
from .options import Option, list_input_paths, validate_options

type InputFormat = Annotated[str, Option(choices=INPUT_FORMATS)]
type OutputFormat = Annotated[str, Option(choices=OUTPUT_FORMATS)]


@validate_options
def read_transform(
    source: TransformSource,
    *,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
    format: InputFormat | None = None,
) -> sitk.Transform:
    """Read a transform of ITK, ANTs, elastix, FSL, greedy, NiftyReg, SPM, FreeSurfer, MINC or DICOM.

    Parameters
    ----------
    source : path, SimpleITK.Transform, SimpleITK.Image, array of shape (d + 1, d + 1), or a list of these
        A file, a field of LPS displacements, or a matrix from fixed to moving points in LPS mm. A list is a chain, in
        the order in which a fixed point passes through it. A path can start with ``inverse:``, and with a format
        such as ``greedy:``.
    fixed, moving : path or image, optional
        The images that the transform relates, which FSL's formats need. Giving both for a bare ``.mat`` matrix
        declares it an FSL matrix.
    format : str, optional
        The convention of a file that does not state its own: ``fsl``, ``greedy`` or ``niftyreg`` for a matrix, and
        ``displacement-field``, ``ras-displacement-field``, ``spm`` or ``fsl`` for a field.

    Returns
    -------
    SimpleITK.Transform
        Maps fixed points to moving points in LPS mm.

    Examples
    --------
    >>> regsure.read_transform([[1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]).TransformPoint((0, 0, 0))
    (5.0, 0.0, 0.0)
    """
    has_both_images = fixed is not None and moving is not None
    if (
        format is None
        and has_both_images
        and isinstance(source, str | os.PathLike)
        and could_be_fsl_matrix(Path(source))
    ):
        format = "fsl"
    return reading.read_transform(source, fixed=fixed, moving=moving, format=format)


@validate_options
def read_frame_transforms(
    source: TransformSource,
    *,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
    format: InputFormat | None = None,
) -> FrameTransforms:
    """Read one transform for each frame of a series.

    Parameters
    ----------
    source : path, array of shape (n, d + 1, d + 1), or a list of transforms
        An ITK or LTA file with several transforms, a directory of numbered files, or a list with one item for each
        frame.
    fixed, moving : path or image, optional
        As for `read_transform`.
    format : str, optional
        As for `read_transform`.

    Returns
    -------
    FrameTransforms
        A tuple of SimpleITK transforms that `apply_to_image` applies frame by frame, also as a step of a chain.

    Examples
    --------
    >>> shifts = [sitk.TranslationTransform(3, (index, 0, 0)) for index in range(3)]
    >>> len(regsure.read_frame_transforms(shifts))
    3
    """
    if isinstance(source, list | tuple):
        return FrameTransforms(
            reading.read_transform(item, f"transform of frame {index}", fixed=fixed, moving=moving, format=format)
            for index, item in enumerate(source)
        )
    return FrameTransforms(map(compose_steps, read_chains(source, fixed=fixed, moving=moving, format=format)))


@validate_options
def compose_transforms(
    transforms: Sequence[TransformSource], *, invert: Sequence[bool] | None = None
) -> sitk.Transform:
    """Compose a chain into one transform, so that an image is interpolated only once.

    Parameters
    ----------
    transforms : list
        Anything that `read_transform` reads, in the order in which a fixed point passes through it.
    invert : list of bool, optional
        Whether each step is inverted. A non-linear step is inverted numerically.

    Returns
    -------
    SimpleITK.Transform
        An affine transform if every step is linear, otherwise a composite transform.

    Examples
    --------
    >>> first, second = sitk.TranslationTransform(3, (5, 0, 0)), sitk.TranslationTransform(3, (0, 2, 0))
    >>> regsure.compose_transforms([first, second], invert=[False, True]).TransformPoint((0, 0, 0))
    (5.0, -2.0, 0.0)
    """
    if not isinstance(transforms, list | tuple) or not transforms:
        raise InputError("`transforms` is not a list with at least one transform. Give [first, second, ...].")
    invert = [False] * len(transforms) if invert is None else invert
    if len(invert) != len(transforms):
        raise InputError(f"`invert` has {len(invert)} values for {len(transforms)} transforms. Give one for each.")
    steps = []
    for index, (source, is_inverted) in enumerate(zip(transforms, invert, strict=True)):
        name = f"chain's step {index + 1}"
        chain = reading.get_single_chain(read_chains(source, name), name)
        steps += invert_steps(chain) if is_inverted else chain
    return compose_steps(steps)


@validate_options
def write_transform(
    transform: TransformSource,
    path: PathLike,
    *,
    format: OutputFormat | None = None,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a transform or a chain for ITK, Slicer, ANTs, elastix or FSL.

    Parameters
    ----------
    transform : path, SimpleITK.Transform, matrix, or a list of these
        Maps fixed points to moving points.
    path : path
        The output file. For elastix, a non-linear transform also gets a ``.field.nrrd`` file beside it.
    format : {"itk", "displacement-field", "elastix", "fsl"}, optional
        By default a displacement field if ``path`` names an image, and otherwise ITK.
    fixed : path or image, optional
        The grid on which a field is sampled, and onto which transformix resamples. FSL's formats need it.
    moving : path or image, optional
        FSL's formats need it.
    overwrite : bool
        Replace an existing file. An input is never replaced.

    Returns
    -------
    Path
        The output file.

    Examples
    --------
    >>> shift = sitk.TranslationTransform(3, (5, 0, 0))
    >>> regsure.write_transform(shift, "flirt.mat", format="fsl", fixed="fixed.nii.gz", moving="moving.nii.gz").name
    'flirt.mat'
    """
    input_paths = list_input_paths(write_transform, {"transform": transform, "fixed": fixed, "moving": moving})
    fixed_grid = None if fixed is None else read_spatial_grid(fixed, "fixed image")
    moving_grid = None if moving is None else read_spatial_grid(moving, "moving image")
    mapping = reading.read_transform(transform, fixed=fixed_grid, moving=moving_grid)
    files = encode_transform(mapping, Path(path), format, fixed_grid, moving_grid)
    for file_path in files:
        check_output_file(file_path, overwrite, input_paths)
    for file_path, content in files.items():
        write_single_file(file_path, content, overwrite=overwrite, input_paths=input_paths)
    return Path(path)


@validate_options
def convert_transform(
    transform: TransformSource,
    *,
    output: PathLike,
    format: OutputFormat | None = None,
    fixed: ImageSource | None = None,
    moving: ImageSource | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert a transform or a chain for ITK, Slicer, ANTs, elastix or FSL.

    Parameters
    ----------
    transform
        The transform, or the steps of a chain from fixed to moving points; a path can start with inverse: or with a
        format such as fsl:.
    format
        The output format; by default a displacement field for an image's file name, and otherwise ITK.
    fixed
        The fixed image, whose grid a field, elastix and FSL need.
    moving
        The moving image, whose grid FSL needs.
    """
    return write_transform(transform, output, format=format, fixed=fixed, moving=moving, overwrite=overwrite)
