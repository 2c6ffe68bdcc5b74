"""The widgets for a pair of volumes, which RegConfidence and GroupwiseReg share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..images.resampling import INTERPOLATIONS
from ..scene.confidence_logic import build_pair_request
from ..scene.evaluation_logic import build_evaluation_request
from ..scene.nodes import Node, collect_nodes
from .panel import FormError, FormValues, PendingJob
from .widget_bindings import (
    BooleanBinding,
    ChoiceBinding,
    FloatBinding,
    IntegerBinding,
    NodeBinding,
    SegmentBinding,
    WidgetBinding,
    addAutomaticChoice,
)


def createPairBindings(ui: Any) -> list[WidgetBinding]:
    """Bind the two volumes with their masks, landmarks, targets and output options."""
    return [
        *map(NodeBinding, (ui.fixed, ui.moving, ui.fixedMask, ui.movingMask, ui.initial)),
        *map(NodeBinding, (ui.fixedLandmarks, ui.movingLandmarks, ui.fixedTestLandmarks, ui.movingTestLandmarks)),
        *map(NodeBinding, (ui.fixedLabels, ui.movingLabels, ui.targets)),
        SegmentBinding(ui.fixedSegment, "fixedMask"),
        SegmentBinding(ui.movingSegment, "movingMask"),
        FloatBinding(ui.level),
        IntegerBinding(ui.magnification),
        ChoiceBinding(ui.interpolation, addAutomaticChoice({name: name for name in INTERPOLATIONS})),
        BooleanBinding(ui.makeVolumes),
    ]


def readOutputArguments(values: FormValues) -> dict[str, Any]:
    """Return the arguments that select the outputs of any registration, also of a group or a sequence."""
    return {
        "targets": values.targets,
        "level": values.level / 100,
        "interpolation": values.interpolation or None,
        "transform_only": not values.makeVolumes,
    }


def _readPairArguments(values: FormValues) -> dict[str, Any]:
    """Return the arguments that every job on a pair takes, or raise ``FormError``."""
    missing = [f"a {name}" for name in ("fixed", "moving") if getattr(values, name) is None]
    if missing:
        raise FormError(f"Select {' and '.join(missing)} volume, or load the demo data.")
    if values.fixed is values.moving:
        raise FormError("Select two different volumes.")
    if (values.fixedTestLandmarks is None) != (values.movingTestLandmarks is None):
        raise FormError("Select test landmarks for both volumes, or for neither.")
    if values.fixedLabels is not None and values.movingLabels is None:
        raise FormError("Select the moving labels that the fixed labels are compared with.")
    return {
        "fixed": values.fixed,
        "moving": values.moving,
        "fixed_mask": values.fixedMask,
        "fixed_segment": values.fixedSegment or None,
        "moving_mask": values.movingMask,
        "moving_segment": values.movingSegment or None,
        "fixed_labels": values.fixedLabels,
        "moving_labels": values.movingLabels,
        "magnification": values.magnification,
        **readOutputArguments(values),
    }


def preparePairJob(values: FormValues, modelArguments: Mapping[str, Any]) -> PendingJob:
    """Prepare a registration. ``modelArguments`` are the arguments of ``register_nodes`` that only its model takes."""
    arguments = _readPairArguments(values)
    if (values.fixedLandmarks is None) != (values.movingLandmarks is None):
        raise FormError("Select landmarks for both volumes, or for neither.")
    arguments |= {
        "model": values.model,
        "initial": values.initial,
        "fixed_landmarks": values.fixedLandmarks,
        "moving_landmarks": values.movingLandmarks,
        "fixed_test_landmarks": values.fixedTestLandmarks,
        "moving_test_landmarks": values.movingTestLandmarks,
        **modelArguments,
    }
    return PendingJob(values.model, [values.fixed, values.moving], build_pair_request, arguments)


def prepareEvaluationJob(values: FormValues, transform: Node | None) -> PendingJob:
    """Prepare the evaluation of ``transform`` or, without one, of the volumes as they are displayed."""
    arguments = _readPairArguments(values) | {
        "transform": transform,
        "fixed_landmarks": values.fixedTestLandmarks,
        "moving_landmarks": values.movingTestLandmarks,
    }
    sourceNodes = collect_nodes([values.fixed, values.moving, transform])
    return PendingJob("evaluate", sourceNodes, build_evaluation_request, arguments)
