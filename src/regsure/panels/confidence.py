"""The panel of RegConfidence."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import slicer

from ..metrics.similarity import METRICS, PRIOR_METRICS
from ..scene import demo_data
from ..scene.nodes import Node
from .pairs import createPairBindings, prepareEvaluationJob, preparePairJob
from .panel import FormError, FormValues, Panel, PendingJob
from .transform_files import TransformFileSection
from .widget_bindings import ChoiceBinding, NodeBinding, PathBinding, WidgetBinding, addAutomaticChoice

_METRICS_WITH_PRIOR = ("", *PRIOR_METRICS)  # The automatic choice uses a prior if there is one.


class ConfidencePanel(Panel):
    """Linear registration of two volumes, and evaluation of any transform."""

    PRESERVED_BY_DEMO = ("mode", "model")
    PREFERRED_KEYS = ("error map",)

    def createBindings(self, ui: Any) -> list[WidgetBinding]:
        self._transformFiles = TransformFileSection(self)
        return [
            *self._transformFiles.createBindings(ui),
            *createPairBindings(ui),
            ChoiceBinding(ui.model, {"rigid": "Rigid", "affine": "Affine"}),
            ChoiceBinding(ui.measure, addAutomaticChoice(METRICS)),
            PathBinding(ui.prior),
            ChoiceBinding(ui.mode, {"register": "Register two volumes", "evaluate": "Evaluate a transform"}),
            NodeBinding(ui.evaluatedTransform),
        ]

    def updateVisibility(self, values: FormValues) -> None:
        self._transformFiles.updateVisibility(values)
        self.ui.registrationInputs.visible = self.ui.registrationAdvanced.visible = values.mode == "register"
        self.ui.evaluationInputs.visible = values.mode == "evaluate"
        self.ui.prior.enabled = values.measure in _METRICS_WITH_PRIOR
        self.ui.magnification.enabled = values.targets is not None

    def prepareJob(self, values: FormValues) -> PendingJob:
        if values.mode == "evaluate":
            return prepareEvaluationJob(values, values.evaluatedTransform)
        if values.measure in PRIOR_METRICS and not values.prior:
            raise FormError("This metric needs a prior. Select one under Advanced, or choose another metric.")
        prior = Path(values.prior) if values.prior and values.measure in _METRICS_WITH_PRIOR else None
        return preparePairJob(values, {"metric": values.measure or None, "prior": prior})

    def addDemoData(self, values: FormValues) -> tuple[Mapping[str, Any], Node]:
        if values.mode == "evaluate":
            fixed, moving, transform = demo_data.add_misregistered_pair(slicer.mrmlScene)
            targets = demo_data.add_targets(slicer.mrmlScene)
            return {"fixed": fixed, "moving": moving, "evaluatedTransform": transform, "targets": targets}, fixed
        mr, pet, targets = demo_data.add_mr_and_pet(slicer.mrmlScene)
        return {"fixed": mr, "moving": pet, "targets": targets}, mr
