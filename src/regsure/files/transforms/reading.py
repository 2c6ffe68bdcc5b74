"""Any transform argument as a chain of SimpleITK transforms from fixed to moving points, in LPS mm."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from ...core.errors import InputError
from ...images.grid import Grid
from ...images.segment_metadata import is_segmentation
from ...transforms.chain import ChainStep, FrameTransforms, compose_steps, invert_steps
from ...transforms.matrices import build_linear_transform
from ..dicom.detection import is_dicom_file
from ..image_files import ImageSource, read_raw_image
from ..limits import check_frame_count
from ..names import VOLUME_SUFFIXES
from ..paths import InputPath, PathLike, validate_input_file
from ..series import read_series
from ..stored_image import get_spatial_grid
from . import itk
from .elastix import read_elastix_transform
from .freesurfer import read_lta
from .mni import read_mni_transform
from .text_matrix import is_affine_matrix, read_text_matrix
from .transform_file import GridLoader, Side, TransformFile
from .vector_image import convert_itk_field, read_vector_image

logger = logging.getLogger(__name__)

type TransformStep = sitk.Transform | sitk.Image | np.ndarray | PathLike | FrameTransforms
type TransformSource = TransformStep | Sequence[TransformStep]

INPUT_FORMATS = ("itk", "displacement-field", "ras-displacement-field", "elastix", "fsl", "greedy", "niftyreg", "spm")
INVERSE_PREFIX = "inverse"
_UNSUPPORTED_SUFFIXES = {".m3z": "a FreeSurfer morph", ".x5": "an X5 file", ".dat": "a FreeSurfer register.dat file"}


def read_transform(
    source: TransformSource,
    name: str = "transform",
    *,
    fixed: ImageSource | Grid | None = None,
    moving: ImageSource | Grid | None = None,
    format: str | None = None,
) -> sitk.Transform:
    """Read one transform or chain. The arguments are those of ``read_chains``."""
    return compose_steps(get_single_chain(read_chains(source, name, fixed=fixed, moving=moving, format=format), name))


def read_chains(
    source: TransformSource,
    name: str = "transform",
    *,
    fixed: ImageSource | Grid | None = None,
    moving: ImageSource | Grid | None = None,
    format: str | None = None,
) -> list[list[ChainStep]]:
    """Read ``source`` as one chain or, if a step has a transform for each frame, as one chain for each frame.

    Parameters
    ----------
    source : TransformSource
        A transform, a displacement field, a homogeneous LPS matrix, a path, or a list of these. A path can start with
        ``inverse:`` and with a format, such as ``fsl:``.
    name : str
        The argument's name in error messages.
    fixed, moving : image or Grid, optional
        The images at the two ends of the chain. They are read only for formats that are relative to voxel grids.
    format : str, optional
        The format of files that neither state theirs nor have a prefix.
    """

    @functools.cache
    def load_grid(side: Side) -> Grid | None:
        image = fixed if side == "fixed" else moving
        if image is None or isinstance(image, Grid):
            return image
        image = read_raw_image(image, f"{side} image")
        # A segmentation is usually cropped, so its grid is not the one that the transform is relative to.
        return None if is_segmentation(image) else read_spatial_grid(image, f"{side} image")

    return _read_source(source, name, format, load_grid)


def get_single_chain(chains: list[list[ChainStep]], name: str) -> list[ChainStep]:
    """Return the only chain of ``chains``, refusing a list with one for each frame."""
    if len(chains) > 1:
        raise InputError(
            f"The {name} holds {len(chains)} transforms, one for each frame, where one is needed. Apply it to a series "
            f"of {len(chains)} frames, or select one from `regsure.read_frame_transforms`."
        )
    return chains[0]


def read_spatial_grid(source: ImageSource, name: str, dimension: int = 3, *, is_series: bool = False) -> Grid:
    """Read the grid of an image, or of one frame. For ``dimension`` 2, a third axis is time only if ``is_series``."""
    image = read_raw_image(source, name)
    if (image.GetDimension(), dimension) == (3, 2) and (is_series or image.GetDepth() == 1):
        image = read_series(image, name=name).read_frame(0)
    return get_spatial_grid(Grid.from_image(image))


def _split_prefixes(source: PathLike) -> tuple[str, list[str]]:
    """Split ``inverse:fsl:a.mat`` into its path and its prefixes. The name of an existing file is left whole."""
    text, prefixes = os.fspath(source), []
    while not os.path.exists(text) and text.partition(":")[0] in (INVERSE_PREFIX, *INPUT_FORMATS) and ":" in text:
        prefix, _, text = text.partition(":")
        prefixes.append(prefix)
    return text, prefixes


def _read_source(source: Any, name: str, format: str | None, load_grid: GridLoader) -> list[list[ChainStep]]:
    if isinstance(source, sitk.Transform):
        return [[ChainStep(source)]]
    if isinstance(source, sitk.Image):
        return [[convert_itk_field(source, name)]]
    if isinstance(source, str | os.PathLike):
        return _read_path(source, name, format, load_grid)
    if isinstance(source, FrameTransforms) and source:
        return [[ChainStep(transform)] for transform in source]
    if isinstance(source, np.ndarray) or _is_nested_number_list(source):
        return [[ChainStep(transform)] for transform in _convert_matrices(source, name)]
    if isinstance(source, Sequence) and not isinstance(source, bytes) and source:
        return _read_chain(source, name, format, load_grid)
    kind = "an empty list" if isinstance(source, list | tuple) else f"of type {type(source).__name__}"
    raise InputError(f"The {name} is {kind}. Give a SimpleITK transform, a 4×4 matrix, a path, or a list of these.")


def _read_chain(sources: Sequence[Any], name: str, format: str | None, load_grid: GridLoader) -> list[list[ChainStep]]:
    """Concatenate the steps. A step with one transform is repeated for every frame."""

    def load_step_grid(index: int, side: Side) -> Grid | None:
        # The images between the steps are unknown.
        return load_grid(side) if index == (0 if side == "fixed" else len(sources) - 1) else None

    steps, previous_path = [], None
    for index, source in enumerate(sources):
        step_name = name if len(sources) == 1 else f"{name}'s step {index + 1}"
        step_grid_loader = functools.partial(load_step_grid, index)
        if isinstance(source, str | os.PathLike):
            steps.append(_read_path(source, step_name, format, step_grid_loader, previous_path))
            previous_path = Path(source) if os.path.isfile(source) else None
        else:
            steps.append(_read_source(source, step_name, format, step_grid_loader))
            previous_path = None
    frame_counts = {len(chains) for chains in steps}
    if len(frame_counts - {1}) > 1:
        raise InputError(f"The steps of the {name} are for {sorted(frame_counts - {1})} frames. Give equal counts.")
    return [[step for chains in steps for step in chains[frame % len(chains)]] for frame in range(max(frame_counts))]


def _read_path(
    source: PathLike, name: str, format: str | None, load_grid: GridLoader, previous_path: Path | None = None
) -> list[list[ChainStep]]:
    path, prefixes = _split_prefixes(source)
    format = next((prefix for prefix in prefixes if prefix != INVERSE_PREFIX), format)
    is_inverted = prefixes.count(INVERSE_PREFIX) % 2 == 1

    def load_file_grid(side: Side) -> Grid | None:
        if not is_inverted:
            return load_grid(side)
        return load_grid("moving" if side == "fixed" else "fixed")

    input_path = InputPath.from_source(path, name)
    file = TransformFile(input_path.path, name, format=format, load_grid=load_file_grid, previous_path=previous_path)
    with input_path.translate_os_errors():
        if file.path.is_file() and is_dicom_file(file.path):
            from ..dicom.registration import read_dicom_registration  # Deferred: pydicom is slow to import.

            chains = [[ChainStep(read_dicom_registration(path, name))]]
        else:
            input_path.validate_selectors_applied()
            chains = _read_directory(file) if file.path.is_dir() else _read_file(file)
    return [invert_steps(chain) for chain in chains] if is_inverted else chains


def _read_directory(directory: TransformFile) -> list[list[ChainStep]]:
    """Read numbered files, such as MCFLIRT's ``MAT_0000`` or ``frame-0000.tfm``, as the transforms of the frames."""
    paths_by_number = {}
    paths = [path for path in directory.path.iterdir() if not path.name.startswith(".")]
    for path in paths:
        if match := re.fullmatch(r"(\D*)(\d+)(\.\D[\w.]*)?", path.name):
            paths_by_number[int(match[2])] = path
    numbers = sorted(paths_by_number)
    if not numbers or len(numbers) < len(paths) or numbers[-1] - numbers[0] >= len(numbers):
        raise directory.build_error(
            "is a directory, but not one of consecutively numbered files with a transform for each frame. Give a "
            "transform file, or the `transforms` directory of a motion correction."
        )
    check_frame_count(len(numbers))
    files = [replace(directory, path=paths_by_number[number]) for number in numbers]
    return [get_single_chain(_read_file(file), file.path.name) for file in files]


def _read_file(file: TransformFile) -> list[list[ChainStep]]:
    """Choose the reader by the file's content, since ``.mat``, ``.txt`` and ``.xfm`` each serve several tools."""
    validate_input_file(file.path, file.name)
    signature, suffix = file.read_signature(), file.path.suffix.lower()
    logger.debug("Reading the %s as format %s", file.name, file.format or "stated by the file")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise file.build_error(
            f"is {_UNSUPPORTED_SUFFIXES[suffix]}, which is not supported. Convert it to an ITK transform or field."
        )
    if file.path.name.lower().endswith(VOLUME_SUFFIXES):
        return [[read_vector_image(file)]]
    if "\0" in signature:
        return [[ChainStep(itk.read_itk_binary(file)) if suffix in itk.BINARY_SUFFIXES else read_vector_image(file)]]
    if re.search(r"#Insight Transform|Transform: \w+_\d_\d", signature):
        return itk.read_itk_text(file)
    if "MNI Transform File" in signature:
        return [[ChainStep(read_mni_transform(file))]]
    if suffix == ".lta" or "nxforms" in signature:
        return [[ChainStep(transform)] for transform in read_lta(file)]
    if suffix == ".toml" or re.search(r"(?m)^\s*\(\w+\s", signature):
        return [[ChainStep(read_elastix_transform(file, _read_linked_file))]]
    return [[ChainStep(read_text_matrix(file))]]


def _read_linked_file(file: TransformFile) -> sitk.Transform:
    return compose_steps(get_single_chain(_read_file(file), file.name))


def _is_nested_number_list(source: Any) -> bool:
    first_row = source[0] if isinstance(source, list | tuple) and source else None
    return (
        isinstance(first_row, list | tuple | np.ndarray)
        and len(first_row) > 0
        and isinstance(first_row[0], int | float | np.number)
    )


def _convert_matrices(source: Any, name: str) -> list[sitk.Transform]:
    """Convert one homogeneous matrix, or a stack with one for each frame."""
    try:
        matrices = np.asarray(source, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} is not a matrix of numbers. Give a 4×4 matrix, or 3×3 in 2D.") from error
    if matrices.shape[-2:] not in ((3, 3), (4, 4)) or matrices.ndim > 3 or not matrices.size:
        raise InputError(f"The {name} is an array of shape {matrices.shape}. Give a 4×4 matrix, or 3×3 in 2D.")
    matrices = matrices.reshape(-1, *matrices.shape[-2:])
    for matrix in matrices:
        if not is_affine_matrix(matrix):
            raise InputError(
                f"The {name} is not a finite affine matrix: its last row is {matrix[-1].tolist()}. Give one whose last "
                "row is zeros and a one, with the translation in the last column."
            )
    return [build_linear_transform(matrix) for matrix in matrices]
