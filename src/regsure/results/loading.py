"""``load_result``: any saved result, by the format that its record names."""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path
from typing import overload

from ..core.errors import InputError
from ..files.paths import PathLike
from ..files.records import RESULT_FILE, get_format_name, validate_header
from .base import Result
from .prior import PRIOR_FILE, Prior, load_prior
from .stored import StoredResult

# The result class of each format, as "module:class" in this package. A module is imported on first use.
RESULT_CLASSES = {
    "apply": "application:ApplyResult",
    "linear": "linear:LinearResult",
    "elastic": "elastic:ElasticResult",
    "evaluation": "evaluation:EvaluationResult",
    "learn-prior": "prior:Prior",
    "group": "group:GroupResult",
    "motion": "motion:MotionResult",
    "curves": "time_curves:TimeCurves",
    "overlap": "overlap:Overlap",
    "fuse": "label_fusion:LabelFusion",
    "segment": "atlas_segmentation:AtlasSegmentation",
    "quality": "quality:ModelQuality",
    "ranking": "quality:Ranking",
    "pairs": "batch:BatchResult",
}


@overload
def load_result(directory: PathLike) -> Result: ...
@overload
def load_result[ResultType: Result](directory: PathLike, result_class: type[ResultType]) -> ResultType: ...
def load_result(directory: PathLike, result_class: type[Result] = Result) -> Result:
    """Load a result that a command or ``save`` wrote, in this or an earlier release.

    Images and other large files are read on first use, so the directory has to stay in place until then.

    Parameters
    ----------
    directory : path
        The result directory, or its ``result.json``.
    result_class : type, optional
        The expected class. Any other result is refused, and a type checker knows the members of the one returned.

    Returns
    -------
    Result
        An instance of the class that was saved.

    Examples
    --------
    >>> directory = regsure.register_rigid("fixed.nii.gz", "moving.nii.gz").save("rigid-result")
    >>> regsure.load_result(directory, regsure.LinearResult).model
    'rigid'
    """
    record_path = Path(directory) / RESULT_FILE if Path(directory).is_dir() else Path(directory)
    if issubclass(Prior, result_class) and not record_path.exists() and (Path(directory) / PRIOR_FILE).exists():
        return load_prior(directory)  # Prior.save of release 0.1 wrote only that file.
    stored = StoredResult.from_path(record_path)
    format_name = get_format_name(stored.record)
    if format_name not in RESULT_CLASSES:
        raise InputError(
            f"The file {record_path} is not a result that this release of RegSure can read. Check the path, or "
            "update RegSure."
        )
    module_name, _, class_name = RESULT_CLASSES[format_name].partition(":")
    stored_class: type[Result] = getattr(importlib.import_module(f"{__package__}.{module_name}"), class_name)
    if not issubclass(stored_class, result_class):
        raise InputError(
            f"The result ({record_path}) is a {class_name}, not a {result_class.__name__}. Check the path."
        )
    validate_header(stored.record, f"result ({record_path})", format_name, stored_class.FORMAT_VERSION)
    try:
        return replace(stored_class.from_record(stored.record, stored), stored=stored)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The result ({record_path}) is damaged: {error!r}. Run the job again.") from error
