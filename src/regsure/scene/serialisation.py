"""Messages between the application and a worker: a JSON tree with one ``.npy`` file for each array, and no pickle.

A value that JSON lacks is stored as an object with a single key, which names the value's type.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk

from ..core.table import Table
from ..files.points.point_list import PointList
from ..images.grid import Grid
from ..transforms.matrices import build_linear_transform, extract_matrix
from .job_request import DisplayConfig, JobRequest
from .node_content import CONTENT_CLASSES

_MIN_MAPPED_BYTE_COUNT = 1 << 24  # Only voxels and fields are this large. Windows cannot delete a mapped file.
_DATACLASSES: dict[str, Any] = {
    cls.__name__: cls for cls in (DisplayConfig, Grid, JobRequest, PointList, Table, *CONTENT_CLASSES)
}


def serialise_message(path: Path, message: Any) -> None:
    """Write ``message``, evaluating its callables one at a time. ``path`` appears last and atomically."""
    array_numbers = itertools.count()

    def save_array(array: np.ndarray) -> str:
        file_name = f"{path.stem}-{next(array_numbers)}.npy"
        np.save(path.with_name(file_name), array, allow_pickle=False)
        return file_name

    def encode_value(value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | str() | int() | float():
                return value
            case list():
                return [encode_value(item) for item in value]
            case tuple():
                return {"tuple": encode_value(list(value))}
            case Mapping():
                return {"mapping": [encode_value(list(item)) for item in value.items()]}
            case os.PathLike():
                return {"path": os.fspath(value)}
            case np.ndarray():
                return {"array": save_array(value)}
            case sitk.Image():
                metadata = {key: value.GetMetaData(key) for key in value.GetMetaDataKeys()}
                file_name = save_array(sitk.GetArrayViewFromImage(value))
                return {"image": encode_value([file_name, Grid.from_image(value), metadata])}
            case sitk.Transform():
                return encode_transform(value.Downcast())
        if type(value) in _DATACLASSES.values():
            field_values = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return {type(value).__name__: encode_value(field_values)}
        if callable(value):
            return {"lazy": encode_value(value())}
        raise TypeError(f"A {type(value).__name__} cannot be serialised for a worker process.")

    def encode_transform(transform: Any) -> Any:
        if transform.IsLinear():
            return {"matrix": extract_matrix(transform).tolist()}
        if isinstance(transform, sitk.CompositeTransform):
            steps = [transform.GetNthTransform(index) for index in range(transform.GetNumberOfTransforms())]
            return {"composite": encode_value(steps)}
        return {"field": encode_value(transform.GetDisplacementField())}

    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(encode_value(message)), "ascii")
    partial_path.replace(path)


def deserialise_message(path: Path) -> Any:
    """Read a message. Each callable is restored as one that loads its value from the files when it is called."""
    decoders: dict[str, Callable[[Any], Any]] = {
        "tuple": tuple,
        "mapping": dict,
        "path": Path,
        "array": lambda file_name: _load_array(path.with_name(file_name)),
        "image": lambda parts: _load_image(path.with_name(parts[0]), *parts[1:]),
        "matrix": lambda rows: build_linear_transform(np.array(rows)),
        "composite": sitk.CompositeTransform,
        "field": sitk.DisplacementFieldTransform,
    }

    def decode_value(value: Any) -> Any:
        if isinstance(value, list):
            return [decode_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((type_name, content),) = value.items()
        if type_name == "lazy":
            return functools.partial(decode_value, content)
        if type_name in _DATACLASSES:
            return _DATACLASSES[type_name](*decode_value(content))
        return decoders[type_name](decode_value(content))

    return decode_value(json.loads(path.read_text("ascii")))


def _load_array(path: Path) -> np.ndarray:
    """Load a small array. Map a large one, which its consumer copies and releases at once."""
    mmap_mode: Literal["r"] | None = "r" if path.stat().st_size >= _MIN_MAPPED_BYTE_COUNT else None
    return np.asarray(np.load(path, mmap_mode, allow_pickle=False))


def _load_image(voxel_path: Path, grid: Grid, metadata: Mapping[str, str]) -> sitk.Image:
    image = grid.create_image(_load_array(voxel_path))
    for key, text in metadata.items():
        image.SetMetaData(key, text)
    return image
