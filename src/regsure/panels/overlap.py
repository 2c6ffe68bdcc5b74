"""The panel of RegOverlap."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import slicer

from ..scene import demo_data
from ..scene.fusion_logic import build_fusion_request
from ..scene.nodes import Node
from ..scene.overlap_logic import build_overlap_request, build_quality_request, match_transforms_to_volumes
from .panel import FormError, FormValues, Panel, PendingJob
from .widget_bindings import (
    BooleanBinding,
    ChoiceBinding,
    FloatBinding,
    IntegerBinding,
    NodeBinding,
    NodeListBinding,
    SegmentBinding,
    TextBinding,
    WidgetBinding,
)

_MODES = {
    "overlap": "Overlap of labels",
    "segments": "Compare two segments",
    "fuse": "Fuse labels into a consensus",
    "quality": "Model quality, without labels",
}
_WEIGHTINGS = {
    "equal": "Each label equally",
    "volume": "Each voxel equally",
    "inverse-volume": "Inverse volume",
    "complexity": "Complexity",
}
_KINDS = {"auto": "Automatic", "labels": "Label values", "probabilities": "Probabilities"}
_DEMO_TOLERANCE_MM = 6.0  # Two voxels of the simulated head.


class OverlapPanel(Panel):
    """Overlap and fusion of labels, and model quality."""

    PRESERVED_BY_DEMO = ("mode",)

    def createBindings(self, ui: Any) -> list[WidgetBinding]:
        return [
            ChoiceBinding(ui.mode, _MODES),
            ChoiceBinding(ui.weighting, _WEIGHTINGS),
            ChoiceBinding(ui.kind, _KINDS),
            ChoiceBinding(ui.fusionMethod, {"vote": "Majority vote", "staple": "STAPLE"}),
            *map(NodeListBinding, (ui.maps, ui.images, ui.volumes, ui.transforms)),
            *map(NodeBinding, (ui.mask, ui.reference, ui.colourTable, ui.templateVolume)),
            *map(BooleanBinding, (ui.distances, ui.includeBackground, ui.keepIntensities)),
            *map(FloatBinding, (ui.tolerance, ui.fullScale, ui.radius)),
            *map(IntegerBinding, (ui.samples, ui.modes)),
            *map(NodeBinding, (ui.firstSegmentation, ui.secondSegmentation)),
            *map(TextBinding, (ui.labels, ui.labelMapping)),
            SegmentBinding(ui.maskSegment, "mask"),
            SegmentBinding(ui.firstSegment, "firstSegmentation"),
            SegmentBinding(ui.secondSegment, "secondSegmentation"),
        ]

    def updateVisibility(self, values: FormValues) -> None:
        ui = self.ui
        ui.mapInputs.visible = ui.mapAdvanced.visible = values.mode in ("overlap", "fuse")
        ui.overlapInputs.visible = ui.overlapAdvanced.visible = values.mode == "overlap"
        ui.fusionInputs.visible = values.mode == "fuse"
        ui.maskAdvanced.visible = values.mode != "fuse"
        ui.segmentInputs.visible = values.mode == "segments"
        ui.toleranceInputs.visible = values.mode in ("overlap", "segments")
        ui.qualityInputs.visible = ui.qualityAdvanced.visible = values.mode == "quality"
        ui.distances.enabled = len(values.maps) <= 2
        ui.images.enabled = ui.imagesAll.enabled = values.weighting == "complexity"

    def prepareJob(self, values: FormValues) -> PendingJob:
        preparers = {
            "overlap": _prepareOverlapJob,
            "segments": _prepareSegmentJob,
            "fuse": _prepareFusionJob,
            "quality": _prepareQualityJob,
        }
        return preparers[values.mode](values)

    def addDemoData(self, values: FormValues) -> tuple[Mapping[str, Any], Node]:
        if values.mode == "quality":
            heads, transforms, template = demo_data.add_registered_heads(slicer.mrmlScene)
            return {"volumes": heads, "transforms": transforms, "templateVolume": template}, template
        head, segmentations = demo_data.add_reader_segmentations(slicer.mrmlScene)
        if values.mode == "segments":
            formValues: dict[str, Any] = {"tolerance": _DEMO_TOLERANCE_MM}
            for side, node in zip(("first", "second"), segmentations, strict=False):
                whiteMatterId = node.GetSegmentation().GetSegmentIdBySegmentName("white matter")
                formValues |= {f"{side}Segmentation": node, f"{side}Segment": whiteMatterId}
            return formValues, head
        return {"maps": segmentations, "tolerance": _DEMO_TOLERANCE_MM}, head


def _readMaskArguments(values: FormValues) -> dict[str, Any]:
    return {"mask": values.mask, "mask_segment": values.maskSegment or None}


def _splitList(text: str, separator: str) -> list[str] | None:
    return [item.strip() for item in text.split(separator) if item.strip()] or None


def _readMapArguments(values: FormValues) -> dict[str, Any]:
    if len(values.maps) < 2:
        raise FormError("Tick two or more segmentations, label maps or probability volumes, or load the demo data.")
    return {
        "nodes": values.maps,
        "labels": _splitList(values.labels, ","),
        "label_mapping": _splitList(values.labelMapping, ";"),
        "kind": values.kind,
        "full_scale": values.fullScale or None,
        "reference": values.reference,
        "colour_table": values.colourTable,
    }


def _prepareOverlapJob(values: FormValues) -> PendingJob:
    arguments = _readMapArguments(values) | _readMaskArguments(values)
    images = values.images if values.weighting == "complexity" else []
    if len(images) not in (0, 1, len(values.maps)):
        raise FormError("Tick one intensity volume, or one for each map.")
    arguments |= {
        "weighting": values.weighting,
        "tolerance": values.tolerance or None,
        "distances": values.distances and len(values.maps) == 2,
        "include_background": values.includeBackground,
        "images": images,
    }
    return PendingJob("overlap", values.maps, build_overlap_request, arguments)


def _prepareFusionJob(values: FormValues) -> PendingJob:
    arguments = _readMapArguments(values) | {"method": values.fusionMethod}
    return PendingJob("fuse", values.maps, build_fusion_request, arguments)


def _prepareSegmentJob(values: FormValues) -> PendingJob:
    nodes = [values.firstSegmentation, values.secondSegmentation]
    segments = [values.firstSegment or None, values.secondSegment or None]
    if None in nodes:
        raise FormError("Select the segmentation of each segment, or load the demo data.")
    if nodes[0] is nodes[1] and segments[0] == segments[1]:
        raise FormError("Select two different segments.")
    arguments = {
        "nodes": nodes,
        "segments": segments,
        "tolerance": values.tolerance or None,
        "distances": True,
        **_readMaskArguments(values),
    }
    return PendingJob("overlap", nodes, build_overlap_request, arguments)


def _prepareQualityJob(values: FormValues) -> PendingJob:
    volumes, transforms = values.volumes, values.transforms
    if len(volumes) < 2:
        raise FormError("Tick two or more volumes, or load the demo data.")
    if values.templateVolume is None:
        raise FormError("Select the template: the volume to which the others were registered.")
    if transforms and len(transforms) != len(volumes):
        raise FormError(f"Tick one transform for each of the {len(volumes)} volumes, or none to use their parents.")
    arguments = {
        "volumes": volumes,
        "template": values.templateVolume,
        "transforms": match_transforms_to_volumes(volumes, transforms) or None,
        "samples": values.samples,
        "modes": values.modes,
        "radius": values.radius,
        "keep_intensities": values.keepIntensities,
        **_readMaskArguments(values),
    }
    return PendingJob("quality", [*volumes, *transforms], build_quality_request, arguments)
