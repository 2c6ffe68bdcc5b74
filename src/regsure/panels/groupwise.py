"""The panel of GroupwiseReg."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import slicer

from ..elastic.level_solver import DATA_TERMS
from ..group.joint_problem import GROUP_METRICS
from ..metrics.features import FEATURE_EXTRACTORS
from ..scene import demo_data
from ..scene.fusion_logic import build_atlas_request
from ..scene.group_logic import build_extension_request, build_group_request
from ..scene.motion_logic import build_curve_request, build_motion_request
from ..scene.nodes import Node, collect_nodes
from ..scene.sequences import is_volume_sequence
from .pairs import createPairBindings, preparePairJob, readOutputArguments
from .panel import FormError, FormValues, Panel, PendingJob
from .widget_bindings import (
    BooleanBinding,
    ChoiceBinding,
    FloatBinding,
    IntegerBinding,
    NodeBinding,
    NodeListBinding,
    PathBinding,
    SegmentBinding,
    WidgetBinding,
    addAutomaticChoice,
)

_MODES = {
    "group": "Group: build a template",
    "pair": "Pair: align one volume to another",
    "sequence": "Sequence: correct its motion",
    "atlas": "Atlases: segment a volume",
    "extend": "Saved template: add volumes",
    "curves": "Saved motion result: new curves",
}
# The modes in which each widget is visible.
_MODES_BY_WIDGET = {
    "extensionInputs": ("extend",),
    "groupInputs": ("group", "extend"),
    "pairInputs": ("pair",),
    "sequenceInputs": ("sequence",),
    "curveInputs": ("curves",),
    "regionInputs": ("sequence", "curves"),
    "atlasInputs": ("atlas",),
    "modelInputs": ("group", "pair", "sequence"),
    "targetInputs": ("group", "pair", "sequence", "extend"),
    "demoButton": ("group", "pair", "sequence", "atlas"),
    "advancedSection": ("group", "pair", "sequence", "atlas", "extend"),
    "groupAdvanced": ("group", "extend"),
    "pairAdvanced": ("pair",),
    "sequenceAdvanced": ("sequence",),
    "maskAdvanced": ("sequence", "atlas"),
    "outputAdvanced": ("group", "pair", "sequence", "extend"),
}
_MODELS = {"elastic": "Elastic", "rigid": "Rigid", "affine": "Affine"}
_LINEAR_STAGES = {"auto": "Automatic", "affine": "Affine", "rigid": "Rigid", "none": "None"}
_DEMO_WARP_MM = 2.5  # Just under one voxel of the simulated heads.


class GroupwisePanel(Panel):
    """Registration of a group, a pair or a sequence, and segmentation from atlases."""

    PRESERVED_BY_DEMO = ("mode", "model")
    PREFERRED_KEYS = ("motion", "motion plot")

    def createBindings(self, ui: Any) -> list[WidgetBinding]:
        dataTerms = {name: name.replace("-", " and ").replace("mi", "mutual information") for name in DATA_TERMS}
        return [
            ChoiceBinding(ui.mode, _MODES),
            ChoiceBinding(ui.model, _MODELS),
            ChoiceBinding(ui.dataTerm, addAutomaticChoice(dataTerms)),
            ChoiceBinding(ui.measure, addAutomaticChoice(GROUP_METRICS)),
            ChoiceBinding(ui.linearStage, _LINEAR_STAGES),
            FloatBinding(ui.smoothness),
            *createPairBindings(ui),
            *map(NodeListBinding, (ui.volumes, ui.labelMaps, ui.masks)),
            *map(BooleanBinding, (ui.makeAligned, ui.scoreQuality)),
            *map(NodeBinding, (ui.sequence, ui.region, ui.mask, ui.rigidMask)),
            SegmentBinding(ui.regionSegment, "region"),
            SegmentBinding(ui.rigidSegment, "rigidMask"),
            SegmentBinding(ui.maskSegment, "mask"),
            IntegerBinding(ui.referenceFrame),
            *map(PathBinding, (ui.motionDirectory, ui.groupDirectory)),
            NodeBinding(ui.segmentedVolume),
            *map(NodeListBinding, (ui.atlasVolumes, ui.atlasLabels)),
        ]

    def updateVisibility(self, values: FormValues) -> None:
        ui, isElastic = self.ui, values.model == "elastic" or values.mode == "atlas"
        for widgetName, modes in _MODES_BY_WIDGET.items():
            getattr(ui, widgetName).visible = values.mode in modes
        ui.elasticPairAdvanced.visible = isElastic
        ui.smoothness.enabled = isElastic and values.mode != "extend"
        ui.dataTerm.enabled = isElastic and values.mode in ("group", "pair")
        ui.measure.enabled = not isElastic and values.mode == "group"
        ui.scoreQuality.enabled = values.mode == "group"
        ui.makeAligned.enabled = values.makeVolumes
        ui.magnification.enabled = values.targets is not None

    def prepareJob(self, values: FormValues) -> PendingJob:
        preparers = {
            "group": _prepareGroupJob,
            "pair": _preparePairJob,
            "sequence": _prepareMotionJob,
            "atlas": _prepareAtlasJob,
            "extend": _prepareExtensionJob,
            "curves": _prepareCurveJob,
        }
        return preparers[values.mode](values)

    def addDemoData(self, values: FormValues) -> tuple[Mapping[str, Any], Node]:
        scene = slicer.mrmlScene
        if values.mode == "sequence":
            sequence = demo_data.add_kidney_sequence(scene)
            return {"sequence": sequence}, sequence
        if values.mode == "atlas":
            head, volumes, segmentations = demo_data.add_atlases(scene)
            return {"segmentedVolume": head, "atlasVolumes": volumes, "atlasLabels": segmentations}, head
        warp = _DEMO_WARP_MM if values.model == "elastic" else 0.0
        if values.mode == "pair":
            fixed, moving = demo_data.add_heads(scene, 2, warp=warp)
            return {"fixed": fixed, "moving": moving, "targets": demo_data.add_targets(scene)}, fixed
        heads = demo_data.add_heads(scene, 4, warp=warp)
        return {"volumes": heads}, heads[0]


def _readElasticArguments(values: FormValues) -> dict[str, Any]:
    return {"smoothness": values.smoothness, "data_term": values.dataTerm or None}


def _preparePairJob(values: FormValues) -> PendingJob:
    if values.model != "elastic":
        return preparePairJob(values, {})
    arguments = {
        "linear": values.linearStage,
        "rigid_mask": values.rigidMask,
        "rigid_segment": values.rigidSegment or None,
    }
    return preparePairJob(values, _readElasticArguments(values) | arguments)


def _readMemberArguments(values: FormValues) -> dict[str, Any]:
    for kind, nodes in (("label map", values.labelMaps), ("mask", values.masks)):
        if nodes and len(nodes) != len(values.volumes):
            raise FormError(f"Under Advanced, tick one {kind} for each of the {len(values.volumes)} volumes, or none.")
    return {
        "volumes": values.volumes,
        "labels": values.labelMaps,
        "masks": values.masks,
        "aligned": values.makeAligned and values.makeVolumes,
        **readOutputArguments(values),
    }


def _prepareGroupJob(values: FormValues) -> PendingJob:
    if len(values.volumes) < 2:
        raise FormError("Tick two or more volumes, or load the demo data.")
    arguments = _readMemberArguments(values) | {"model": values.model, "quality": values.scoreQuality}
    if values.model != "elastic":
        arguments["metric"] = values.measure or None
    elif values.dataTerm in ("", *FEATURE_EXTRACTORS):
        arguments |= _readElasticArguments(values)
    else:
        raise FormError("This data term is available only for a pair. Choose another under Advanced.")
    return PendingJob("group", values.volumes, build_group_request, arguments)


def _prepareExtensionJob(values: FormValues) -> PendingJob:
    if not values.groupDirectory:
        raise FormError("Select the output directory of a group.")
    if not values.volumes:
        raise FormError("Tick the volumes to add to the template.")
    arguments = _readMemberArguments(values) | {"group": Path(values.groupDirectory)}
    return PendingJob("extend-group", values.volumes, build_extension_request, arguments)


def _prepareMotionJob(values: FormValues) -> PendingJob:
    if not is_volume_sequence(values.sequence):
        raise FormError("Select a sequence of volumes, or load the demo data.")
    if values.model == "affine":
        raise FormError("Choose the elastic or the rigid model for a sequence.")
    if values.referenceFrame >= (frameCount := values.sequence.GetNumberOfDataNodes()):
        raise FormError(f"Under Advanced, choose a reference among the frames 0 to {frameCount - 1}.")
    arguments = {
        "sequence": values.sequence,
        "model": values.model,
        "reference": "mean" if values.referenceFrame < 0 else values.referenceFrame,
        "mask": values.mask,
        "mask_segment": values.maskSegment or None,
        "region": values.region,
        "region_segment": values.regionSegment or None,
        "smoothness": values.smoothness if values.model == "elastic" else None,
        **readOutputArguments(values),
    }
    return PendingJob("motion", [values.sequence], build_motion_request, arguments)


def _prepareCurveJob(values: FormValues) -> PendingJob:
    if not values.motionDirectory:
        raise FormError("Select the output directory of a motion correction.")
    arguments = {
        "motion": Path(values.motionDirectory),
        "region": values.region,
        "region_segment": values.regionSegment or None,
    }
    return PendingJob("curves", collect_nodes(values.region), build_curve_request, arguments)


def _prepareAtlasJob(values: FormValues) -> PendingJob:
    if values.segmentedVolume is None:
        raise FormError("Select the volume to segment, or load the demo data.")
    # The All button also ticks the volume to segment, which cannot be its own atlas.
    atlasVolumes = [volume for volume in values.atlasVolumes if volume is not values.segmentedVolume]
    if not atlasVolumes:
        raise FormError("Tick one or more atlas volumes.")
    if len(values.atlasLabels) != len(atlasVolumes):
        raise FormError(f"Tick one label map for each of the {len(atlasVolumes)} atlas volumes.")
    arguments = {
        "volume": values.segmentedVolume,
        "atlas_volumes": atlasVolumes,
        "atlas_labels": values.atlasLabels,
        "mask": values.mask,
        "mask_segment": values.maskSegment or None,
        "smoothness": values.smoothness,
    }
    return PendingJob("segment", [values.segmentedVolume, *atlasVolumes], build_atlas_request, arguments)
