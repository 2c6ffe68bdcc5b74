"""ITK transform files (``.tfm``, ``.txt``, ``.h5``, ``.mat``), as ITK, ANTs and Slicer write them."""

from __future__ import annotations

import mmap
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ...transforms.chain import ChainStep, list_steps
from ...transforms.matrices import extract_matrix
from ..image_formats.itk import HDF5_LOCK
from .transform_file import TransformFile, add_linear_transform

BINARY_SUFFIXES = (".h5", ".hdf5", ".hdf", ".mat")
CLASS_PATTERN = r"([A-Za-z0-9]{0,60}Transform(?:Base)?)_(?:double|float)_(\d)_\d"
# Classes that SimpleITK lacks, and its classes with the same parameters.
_EQUIVALENT_CLASSES = {
    "Rigid3DTransform": "AffineTransform",
    "MatrixOffsetTransformBase": "AffineTransform",
    "FixedCenterOfRotationAffineTransform": "AffineTransform",
    "Rigid2DTransform": "Euler2DTransform",
    "BSplineDeformableTransform": "BSplineTransform",
}
_CONVERSION_ADVICE = (
    "If Slicer opens it, convert it to a displacement field in the Transforms module and save that as .nrrd."
)


@dataclass(frozen=True)
class _Entry:
    """One transform of a text file. Slicer marks an inverted one with the class prefix ``Inverse``."""

    class_name: str
    dimension: int
    is_inverted: bool
    text: str


def read_itk_text(file: TransformFile) -> list[list[ChainStep]]:
    """Read a text file as one chain for each frame. Without a composite entry, each transform is a frame."""
    entries = _split_entries(file)
    if entries and entries[0].class_name == "CompositeTransform":
        return [_build_steps(file, entries[1:], entries[0].dimension)[::-1]]
    if not entries:
        raise file.build_error("is truncated or damaged: it lists no transform. Save it again.")
    steps = _build_steps(file, entries, entries[0].dimension)
    if entries[0].class_name == "BSplineDeformableTransform" and len(steps) == 2 and steps[1].transform.IsLinear():
        # ITK 3 stores a bulk transform after its B-spline, and adds the two.
        chain = add_linear_transform(steps[0].transform, extract_matrix(steps[1].transform))
        bulk_steps = [ChainStep(transform, entries[0].is_inverted) for transform in chain]
        return [bulk_steps[::-1] if entries[0].is_inverted else bulk_steps]
    return [[step] for step in steps]


def read_itk_binary(file: TransformFile) -> sitk.Transform:
    """Read an HDF5 or MATLAB file."""
    try:
        with HDF5_LOCK:
            transform = sitk.ReadTransform(str(file.path))
    except RuntimeError as error:
        for class_name in _find_class_names(file.path):
            if re.search("Inverse|Kernel|Deformable|Velocity|Rigid3D", class_name):
                raise file.build_error(f"holds an unsupported {class_name}. {_CONVERSION_ADVICE}") from error
        raise file.build_error(
            "is damaged, or is not an ITK transform. X5 files and SPM's `_sn.mat` files are not supported: export an "
            "ITK transform or a deformation field."
        ) from error
    # SimpleITK returns only the first transform of a list.
    if transform.GetName() != "CompositeTransform" and (count := len(_find_class_names(file.path))) > 1:
        raise file.build_error(f"lists {count} transforms. Save them as one .tfm file, or as one file each.")
    if transform.IsLinear() and not np.isfinite(extract_matrix(transform)).all():
        raise file.build_error("has parameters that are not numbers. Save it again.")
    return transform


def _find_class_names(path: Path) -> list[str]:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        # The literal prefix makes the scan of a large field fast; the class name is then read around each match.
        ends = [match.end() for match in re.finditer(rb"Transform(?:Base)?_(?:double|float)_\d_\d", content)]
        excerpts = [content[max(0, end - 80) : end].decode("latin-1") for end in ends]
    return [re.findall(CLASS_PATTERN, excerpt)[-1][0] for excerpt in excerpts]


def _split_entries(file: TransformFile) -> list[_Entry]:
    _, *fields = re.split(rf"(?m)^\s*Transform:\s*{CLASS_PATTERN}", file.read_text())
    return [
        _Entry(class_name.removeprefix("Inverse"), int(dimension), class_name.startswith("Inverse"), text)
        for class_name, dimension, text in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
    ]


def _build_steps(file: TransformFile, entries: list[_Entry], dimension: int) -> list[ChainStep]:
    """Build the transform of each entry, in file order, by passing them to ITK as one composite transform."""
    if not entries:
        return [ChainStep(sitk.Transform(dimension, sitk.sitkIdentity))]
    lines = ["#Insight Transform File V1.0", f"Transform: CompositeTransform_double_{dimension}_{dimension}"]
    parameter_counts = []
    for entry in entries:
        if re.search("Kernel|Velocity|Composite", entry.class_name):
            raise file.build_error(f"holds an unsupported {entry.class_name}. {_CONVERSION_ADVICE}")
        class_name = _EQUIVALENT_CLASSES.get(entry.class_name, entry.class_name)
        lines.append(f"Transform: {class_name}_double_{entry.dimension}_{entry.dimension}")
        counts = []
        for key in ("Parameters", "FixedParameters"):
            match = re.search(rf"(?m)^\s*{key}:(.*)", entry.text)
            if match is None and class_name != "IdentityTransform":
                raise file.build_error(f"is truncated or damaged: its {entry.class_name} has no {key}. Save it again.")
            numbers = file.parse_numbers(match[1].split() if match else [], key)
            lines.append(f"{key}: {' '.join(map(repr, numbers.tolist()))}")
            counts.append(numbers.size)
        parameter_counts.append(counts[0])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "composite.tfm")
        path.write_text("\n".join(lines) + "\n")
        try:
            with HDF5_LOCK:
                steps = list_steps(sitk.ReadTransform(str(path)))[::-1]
        except RuntimeError as error:
            class_names = ", ".join(sorted({entry.class_name for entry in entries}))
            raise file.build_error(
                f"is damaged, or its class is unsupported ({class_names}). Save it again."
            ) from error
    if [step.transform.GetNumberOfParameters() for step in steps] != parameter_counts:
        raise file.build_error("is truncated or damaged: it has the wrong number of Parameters. Save it again.")
    return [replace(step, is_inverted=entry.is_inverted) for step, entry in zip(steps, entries, strict=True)]
