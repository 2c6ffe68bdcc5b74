"""RegSure: medical image registration that says how far to trust it.

Physical space is LPS millimetres, and a transform maps fixed points to moving points.

Type checkers read the imports under ``TYPE_CHECKING``. At run time each name is imported on first use, which keeps
start-up short. A test keeps the two lists equal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from .core.errors import Cancelled as Cancelled
from .core.errors import InputError as InputError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api.atlas_segmentation import segment_from_atlases as segment_from_atlases
    from .api.elastic_registration import register_elastic as register_elastic
    from .api.evaluation import evaluate_registration as evaluate_registration
    from .api.group_extension import extend_group as extend_group
    from .api.group_registration import register_group as register_group
    from .api.label_fusion import fuse_labels as fuse_labels
    from .api.label_overlap import overlap as overlap
    from .api.linear_registration import register_affine as register_affine
    from .api.linear_registration import register_rigid as register_rigid
    from .api.motion_correction import correct_motion as correct_motion
    from .api.motion_correction import measure_time_curves as measure_time_curves
    from .api.priors import learn_prior as learn_prior
    from .api.quality import model_quality as model_quality
    from .api.quality import rank_registrations as rank_registrations
    from .api.transform_application import apply_to_image as apply_to_image
    from .api.transform_application import apply_to_points as apply_to_points
    from .api.transform_application import apply_transform as apply_transform
    from .api.transform_conversion import compose_transforms as compose_transforms
    from .api.transform_conversion import read_frame_transforms as read_frame_transforms
    from .api.transform_conversion import read_transform as read_transform
    from .api.transform_conversion import write_transform as write_transform
    from .core.verdict import Finding as Finding
    from .core.verdict import FindingCode as FindingCode
    from .core.verdict import Verdict as Verdict
    from .files.image_files import read_image as read_image
    from .results.application import ApplyResult as ApplyResult
    from .results.atlas_segmentation import AtlasSegmentation as AtlasSegmentation
    from .results.base import Result as Result
    from .results.batch import BatchResult as BatchResult
    from .results.elastic import ElasticResult as ElasticResult
    from .results.evaluation import EvaluationResult as EvaluationResult
    from .results.group import GroupResult as GroupResult
    from .results.label_fusion import LabelFusion as LabelFusion
    from .results.linear import LinearEstimate as LinearEstimate
    from .results.linear import LinearResult as LinearResult
    from .results.linear import load_linear_result as load_linear_result
    from .results.loading import load_result as load_result
    from .results.motion import MotionResult as MotionResult
    from .results.overlap import Overlap as Overlap
    from .results.prior import Prior as Prior
    from .results.prior import load_prior as load_prior
    from .results.quality import ModelQuality as ModelQuality
    from .results.quality import Ranking as Ranking
    from .results.time_curves import TimeCurves as TimeCurves
    from .results.transform_estimate import TransformEstimate as TransformEstimate
    from .transforms.chain import FrameTransforms as FrameTransforms

_MODULE_BY_NAME = {
    "evaluate_registration": "api.evaluation",
    "EvaluationResult": "results.evaluation",
    "register_elastic": "api.elastic_registration",
    "register_group": "api.group_registration",
    "extend_group": "api.group_extension",
    "GroupResult": "results.group",
    "overlap": "api.label_overlap",
    "register_affine": "api.linear_registration",
    "register_rigid": "api.linear_registration",
    "correct_motion": "api.motion_correction",
    "MotionResult": "results.motion",
    "measure_time_curves": "api.motion_correction",
    "TimeCurves": "results.time_curves",
    "learn_prior": "api.priors",
    "model_quality": "api.quality",
    "rank_registrations": "api.quality",
    "apply_to_image": "api.transform_application",
    "apply_to_points": "api.transform_application",
    "apply_transform": "api.transform_application",
    "compose_transforms": "api.transform_conversion",
    "read_frame_transforms": "api.transform_conversion",
    "read_transform": "api.transform_conversion",
    "write_transform": "api.transform_conversion",
    "ApplyResult": "results.application",
    "FrameTransforms": "transforms.chain",
    "Finding": "core.verdict",
    "FindingCode": "core.verdict",
    "Verdict": "core.verdict",
    "read_image": "files.image_files",
    "Result": "results.base",
    "BatchResult": "results.batch",
    "ElasticResult": "results.elastic",
    "LinearEstimate": "results.linear",
    "LinearResult": "results.linear",
    "load_linear_result": "results.linear",
    "load_result": "results.loading",
    "Overlap": "results.overlap",
    "ModelQuality": "results.quality",
    "Ranking": "results.quality",
    "fuse_labels": "api.label_fusion",
    "segment_from_atlases": "api.atlas_segmentation",
    "LabelFusion": "results.label_fusion",
    "AtlasSegmentation": "results.atlas_segmentation",
    "Prior": "results.prior",
    "load_prior": "results.prior",
    "TransformEstimate": "results.transform_estimate",
}

# A type checker that saw ``__getattr__`` would accept any name.
if not TYPE_CHECKING:
    __all__ = ["Cancelled", "InputError", "__version__", *_MODULE_BY_NAME]

    def __getattr__(name):
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'regsure' has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__():
        return sorted(__all__)
