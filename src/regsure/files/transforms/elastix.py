"""elastix's transform parameter files, in the text or the TOML syntax. They map fixed to moving points in LPS."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import SimpleITK as sitk

from ...images.grid import Grid, build_homogeneous_matrix
from ...transforms.chain import ChainStep, compose_steps, sample_displacements
from ...transforms.matrices import build_field_transform, build_linear_transform, extract_matrix
from .transform_file import TransformFile, add_linear_transform, build_bspline_transform

MAX_LINKED_FILE_COUNT = 50  # Stops a cycle of initial transforms; real chains have fewer than 10.
_LINEAR_CLASSES: dict[str, dict[int, Callable[[], Any]]] = {
    "EulerTransform": {2: sitk.Euler2DTransform, 3: sitk.Euler3DTransform},
    "SimilarityTransform": {2: sitk.Similarity2DTransform, 3: sitk.Similarity3DTransform},
    "AffineTransform": {2: lambda: sitk.AffineTransform(2), 3: lambda: sitk.AffineTransform(3)},
}


@dataclass(frozen=True)
class _ParameterMap:
    """The entries of one file, each a list of strings."""

    file: TransformFile
    entries: Mapping[str, list[str]]

    def get_text(self, key: str, default: str = "") -> str:
        return (self.entries.get(key) or [default])[0]

    def get_numbers(self, key: str, count: int | None = None) -> np.ndarray:
        return self.file.parse_numbers(self.entries.get(key, []), f"the elastix parameter {key}", count)

    def get_grid(self, prefix: str = "") -> Grid:
        """Return the fixed image's grid or, with ``prefix`` ``Grid``, the control grid."""
        size = self.get_numbers(f"{prefix}Size").astype(int)
        dimension = len(size)
        if dimension not in (2, 3) or size.min() < 1:
            raise self.file.build_error(f"has the elastix {prefix}Size {size.tolist()}. Give a 2D or 3D transform.")
        axes = np.diag(self.get_numbers(f"{prefix}Spacing", dimension))
        if f"{prefix}Direction" in self.entries:
            axes = self.get_numbers(f"{prefix}Direction", dimension**2).reshape(dimension, -1).T @ axes  # column-major
        origin = self.get_numbers(f"{prefix}Origin", dimension)
        if f"{prefix}Index" in self.entries:
            origin = origin + axes @ self.get_numbers(f"{prefix}Index", dimension)
        return Grid(tuple(size[::-1].tolist()), build_homogeneous_matrix(axes[:, ::-1], origin))

    def find_file(self, key: str) -> TransformFile:
        """Find the file that the entry ``key`` names, also if the output directory was moved since."""
        stated_path = Path(PureWindowsPath(self.get_text(key)).as_posix())
        current_path = self.file.path.resolve()
        # A relative path starts at this file's directory, or at the directory in which elastix ran.
        candidates = [
            *(parent / stated_path for parent in current_path.parents),
            current_path.parent / stated_path.name,
        ]
        for candidate in (*candidates, stated_path):
            if candidate.is_file() and not candidate.samefile(current_path):
                return replace(self.file, path=candidate, format=None)
        raise self.file.build_error(
            f"has the elastix {key} {self.get_text(key)!r}, which was not found. Copy that file beside this one."
        )


def read_elastix_transform(
    file: TransformFile, read_linked_file: Callable[[TransformFile], sitk.Transform]
) -> sitk.Transform:
    """Read a parameter file with all its initial transforms.

    ``read_linked_file`` reads the ITK transforms and displacement fields to which parameter files refer.
    """
    parameter_maps = [_read_parameter_map(file)]
    while key := _get_initial_transform_key(parameter_maps[-1]):
        if len(parameter_maps) == MAX_LINKED_FILE_COUNT:
            raise file.build_error("has elastix initial transforms that refer to each other. Remove the cycle.")
        initial_file = parameter_maps[-1].find_file(key)
        if file.previous_path is not None and initial_file.path.samefile(file.previous_path):
            raise file.build_error(
                f"already includes its elastix initial transform {initial_file.path.name}, which the chain would "
                "apply twice. Give only the last file."
            )
        parameter_maps.append(_read_parameter_map(initial_file))
    transform = _build_transform(parameter_maps[-1], read_linked_file)
    for parameters in reversed(parameter_maps[:-1]):
        current = _build_transform(parameters, read_linked_file)
        if parameters.get_text("HowToCombineTransforms", "Compose") == "Compose":
            transform = compose_steps([ChainStep(transform), ChainStep(current)])
        else:
            transform = _add_transforms(transform, current, parameters)
    if parameter_maps[0].get_text("UseDirectionCosines") == "false":
        return _restore_directions(transform, parameter_maps[0])
    return transform


def format_elastix_parameters(transform: sitk.Transform | Path, dimension: int, grid: Grid | None) -> str:
    """Format a linear ``transform``, or the path of a displacement field, for resampling onto ``grid``."""
    entries: dict[str, Sequence[str | float]]
    if isinstance(transform, Path):
        entries = {
            "Transform": ["DeformationFieldTransform"],
            "NumberOfParameters": [0],
            "DeformationFieldFileName": [transform.as_posix()],
            "DeformationFieldInterpolationOrder": [1],
        }
    else:
        matrix = extract_matrix(transform)
        entries = {
            "Transform": ["AffineTransform"],
            "NumberOfParameters": [dimension * (dimension + 1)],
            "TransformParameters": [*matrix[:-1, :-1].ravel().tolist(), *matrix[:-1, -1].tolist()],
            "CenterOfRotationPoint": [0] * dimension,
        }
    if grid is not None:
        size, origin, spacing, direction = grid.get_itk_geometry()
        entries |= {"Size": size, "Index": [0] * dimension, "Spacing": spacing, "Origin": origin}
        entries["Direction"] = np.reshape(direction, (dimension, dimension)).T.ravel().tolist()
    entries |= {
        "InitialTransformParameterFileName": ["NoInitialTransform"],
        "HowToCombineTransforms": ["Compose"],
        "FixedImageDimension": [dimension],
        "MovingImageDimension": [dimension],
        "FixedInternalImagePixelType": ["float"],
        "MovingInternalImagePixelType": ["float"],
        "UseDirectionCosines": ["true"],
        "Resampler": ["DefaultResampler"],
        "ResampleInterpolator": ["FinalBSplineInterpolator"],
        "FinalBSplineInterpolationOrder": [1],
        "DefaultPixelValue": [0],
        "ResultImageFormat": ["nii.gz"],
        "ResultImagePixelType": ["float"],
    }
    return "".join(f"({key} {' '.join(map(_format_value, values))})\n" for key, values in entries.items())


def _format_value(value: str | float) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _read_parameter_map(file: TransformFile) -> _ParameterMap:
    text = file.read_text()
    entries = {}
    if file.path.suffix.lower() == ".toml":
        try:
            document = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise file.build_error(f"is not a valid elastix TOML file ({error}). Save it again.") from error
        for key, value in document.items():
            items = value if isinstance(value, list) else [value]
            entries[key] = [str(item).lower() if isinstance(item, bool) else str(item) for item in items]
    else:
        for key, values in re.findall(r'(?m)^[ \t]*\((\w+)((?:[^")\n]++|"[^"\n]*")*+)\)', text):
            entries[key] = [quoted or unquoted for quoted, unquoted in re.findall(r'"([^"]*)"|(\S+)', values)]
    return _ParameterMap(file, entries)


def _get_initial_transform_key(parameters: _ParameterMap) -> str | None:
    """Return the key that names an initial transform. elastix 5.2 changed its spelling."""
    for key in ("InitialTransformParameterFileName", "InitialTransformParametersFileName"):
        if parameters.get_text(key) not in ("", "NoInitialTransform"):
            return key
    return None


def _build_transform(
    parameters: _ParameterMap, read_linked_file: Callable[[TransformFile], sitk.Transform]
) -> sitk.Transform:
    """Build the transform of one file, without its initial transform."""
    class_name = parameters.get_text("Transform")
    if class_name == "File":
        return read_linked_file(replace(parameters.find_file("TransformFileName"), format="itk"))
    if class_name == "DeformationFieldTransform":
        return read_linked_file(replace(parameters.find_file("DeformationFieldFileName"), format="displacement-field"))
    if class_name not in (*_LINEAR_CLASSES, "TranslationTransform", "BSplineTransform", "RecursiveBSplineTransform"):
        raise parameters.file.build_error(
            f"is an elastix {class_name or 'file without a Transform'}, which is not supported. Write its displacement "
            "field with `transformix -def all`, and give that."
        )
    if not parameters.entries.keys() & {"TransformParameters", "ITKTransformParameters"}:
        raise parameters.file.build_error(
            "is an elastix file without TransformParameters. Give the TransformParameters file that elastix wrote."
        )
    if "BSpline" in class_name:
        return _build_bspline(parameters)
    return _build_linear(parameters, class_name)


def _build_linear(parameters: _ParameterMap, class_name: str) -> sitk.Transform:
    is_itk_style = "ITKTransformParameters" in parameters.entries
    key = "ITKTransformParameters" if is_itk_style else "TransformParameters"
    centre_key = "ITKTransformFixedParameters" if is_itk_style else "CenterOfRotationPoint"
    # ITK appends the ComputeZYX flag to the centre of a 3D Euler transform.
    centre = parameters.get_numbers(centre_key)
    dimension = len(parameters.get_numbers(key) if class_name == "TranslationTransform" else centre[:3])
    if dimension not in (2, 3):
        raise parameters.file.build_error(
            f"is an elastix {class_name} that is neither 2D nor 3D, or has no {centre_key}. Check the file."
        )
    if class_name == "TranslationTransform":
        return sitk.TranslationTransform(dimension, parameters.get_numbers(key).tolist())
    transform = _LINEAR_CLASSES[class_name][dimension]()
    transform.SetCenter(centre[:dimension].tolist())
    if isinstance(transform, sitk.Euler3DTransform):
        transform.SetComputeZYX(parameters.get_text("ComputeZYX") == "true" or bool(centre[3:].any()))
    transform.SetParameters(parameters.get_numbers(key, transform.GetNumberOfParameters()).tolist())
    return transform


def _build_bspline(parameters: _ParameterMap) -> sitk.Transform:
    grid = parameters.get_grid("Grid")
    order = parameters.get_text("BSplineTransformSplineOrder", "3")
    if (
        parameters.get_text("UseCyclicTransform") == "true"
        or order not in ("1", "2", "3")
        or min(grid.shape) <= int(order)
    ):
        raise parameters.file.build_error(
            f"is an elastix B-spline that is cyclic or has an unsupported order ({order}) or GridSize. Write its "
            "displacement field with `transformix -def all`, and give that."
        )
    coefficients = parameters.get_numbers("TransformParameters", grid.dimension * grid.size)
    return build_bspline_transform(coefficients.reshape(grid.dimension, *grid.shape), grid, int(order))


def _add_transforms(initial: sitk.Transform, current: sitk.Transform, parameters: _ParameterMap) -> sitk.Transform:
    """Build ``x -> initial(x) + current(x) - x``, which is elastix's combination ``Add``."""
    if initial.IsLinear() and current.IsLinear():
        identity = np.eye(initial.GetDimension() + 1)
        return build_linear_transform(extract_matrix(initial) + extract_matrix(current) - identity)
    if initial.IsLinear() and isinstance(current, sitk.BSplineTransform):
        return compose_steps([ChainStep(step) for step in add_linear_transform(current, extract_matrix(initial))])
    grid = parameters.get_grid()
    return build_field_transform(sample_displacements(initial, grid) + sample_displacements(current, grid), grid)


def _restore_directions(transform: sitk.Transform, parameters: _ParameterMap) -> sitk.Transform:
    """Convert a transform that elastix estimated between images whose direction matrices it set to the identity."""
    moving_grid = parameters.file.require_grid("moving", "is an elastix transform with UseDirectionCosines false")
    rotations = []
    for grid in (parameters.get_grid(), moving_grid):
        direction, origin = grid.axes[:, ::-1], grid.to_physical[:-1, -1]
        rotations.append(build_linear_transform(build_homogeneous_matrix(direction, origin - direction @ origin)))
    return compose_steps([ChainStep(rotations[0], is_inverted=True), ChainStep(transform), ChainStep(rotations[1])])
