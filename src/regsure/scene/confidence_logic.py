"""Registration of two volume nodes: the logic of RegConfidence, and of GroupwiseReg's pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import SimpleITK as sitk

from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..core.validation import validate_choice
from ..files.paths import PathLike
from ..images.grid import Grid
from ..images.resampling import Interpolation
from ..results.prior import Prior
from .console import SceneResult, run_in_scene
from .job_request import DisplayConfig, JobRequest
from .nodes import (
    Node,
    Scene,
    is_transformed_by,
    limit_field_grid,
    read_local_volume,
    read_transform_node,
    read_volume_node,
)
from .request_builder import (
    RequestBuilder,
    describe_parented_volumes,
    list_node_ids,
    read_local_labels,
    read_world_labels,
    select_label_map_ids,
)

PAIR_MODELS = ("rigid", "affine", "elastic")


def register_nodes(
    scene: Scene,
    fixed: Node,
    moving: Node,
    *,
    model: Literal["rigid", "affine", "elastic"] = "rigid",
    fixed_mask: Node | None = None,
    fixed_segment: str | None = None,
    moving_mask: Node | None = None,
    moving_segment: str | None = None,
    initial: Node | None = None,
    fixed_landmarks: Node | None = None,
    moving_landmarks: Node | None = None,
    fixed_test_landmarks: Node | None = None,
    moving_test_landmarks: Node | None = None,
    fixed_labels: Node | None = None,
    moving_labels: Node | None = None,
    targets: Node | None = None,
    level: float = 0.95,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    metric: str | None = None,
    prior: Prior | PathLike | None = None,
    method: str | None = None,
    no_debias: bool = False,
    data_term: str | None = None,
    smoothness: float | None = None,
    linear: Literal["auto", "affine", "rigid", "none"] | None = None,
    rigid_mask: Node | None = None,
    rigid_segment: str | None = None,
    magnification: float | None = None,
    maps: bool = True,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Register two volumes as they are displayed, under any parent transforms. Neither is modified.

    Parameters
    ----------
    fixed, moving : vtkMRMLVolumeNode
    model : {"rigid", "affine", "elastic"}
    fixed_mask, moving_mask : volume, segmentation or markups ROI, optional
        The regions to compare.
    fixed_segment, moving_segment : str, optional
        One segment of a mask, by name or ID. By default all segments are used.
    initial : vtkMRMLTransformNode, optional
        A transform that roughly aligns the moving volume. Only the elastic model accepts a non-linear one.
    fixed_landmarks, moving_landmarks : vtkMRMLMarkupsNode, optional
        Corresponding points, in the same order, that guide the registration.
    fixed_test_landmarks, moving_test_landmarks : vtkMRMLMarkupsNode, optional
        Corresponding points at which the TRE is measured. They do not affect the registration.
    fixed_labels, moving_labels : segmentation or label map volume, optional
        Labels whose overlap is measured. The moving ones are also resampled onto the fixed volume.
    targets : vtkMRMLMarkupsNode, optional
        Points of the fixed volume, each of which gets an error radius and an error ellipsoid.
    level, interpolation, transform_only
        As in `regsure.register_rigid`.
    metric, prior, method, no_debias
        For the rigid and affine models, as in `regsure.register_rigid`. ``no_debias`` is ``debias=False``.
    data_term, smoothness, linear
        For the elastic model, as in `regsure.register_elastic`.
    rigid_mask : volume, segmentation or markups ROI, optional
        For the elastic model: regions of the fixed volume, such as bones, each of which moves rigidly.
    rigid_segment : str, optional
        One segment of ``rigid_mask``, by name or ID.
    magnification : float, optional
        The scale of the error ellipsoids. By default the largest semi-axis is drawn at most 10 mm long.
    maps : bool
        Whether to create the error map and, for the elastic model, the Jacobian and saliency maps.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        ``nodes["transform"]`` aligns the moving volume when it is the parent of that volume or, if the volume is
        already under transforms, of the topmost one.

    Examples
    --------
    >>> shown = RegConfidenceLogic().register(getNode("MR"), getNode("PET"))
    >>> getNode("PET").SetAndObserveTransformNodeID(shown.nodes["transform"].GetID())
    True
    """
    return run_in_scene(build_pair_request, locals())


def build_pair_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of a pair. ``arguments`` are named as in `register_nodes`."""
    builder = RequestBuilder(arguments)
    values, moving = builder.values, arguments["moving"]
    model = validate_choice("model", values.pop("model"), PAIR_MODELS)
    display = convert_pair_arguments(builder, model)
    if (initial := values.get("initial")) is not None:
        # Only the elastic model can start from a non-linear transform.
        grid = limit_field_grid(Grid.from_image(values["fixed"])) if model == "elastic" else None
        is_applied = is_transformed_by(moving, initial)  # The copy of the moving volume then includes it.
        values["initial"] = sitk.Transform() if is_applied else read_transform_node(initial, "initial transform", grid)
    builder.convert_mask("rigid_mask", "rigid_segment")
    builder.convert_points("fixed_test_landmarks")
    builder.convert_points("moving_test_landmarks")
    display = replace(display, omit_maps=not values.pop("maps", True), notes=describe_parented_volumes([moving]))
    return builder.build_request(model, display)


def convert_pair_arguments(builder: RequestBuilder, task: str, *, is_moving_local: bool = False) -> DisplayConfig:
    """Convert the two volumes with their masks, landmarks, labels and targets, and return how to show the result.

    ``task`` ends the title. With ``is_moving_local``, the moving nodes are read without their parent transforms.
    """
    fixed, moving = builder.values["fixed"], builder.values["moving"]
    moving_labels = builder.values.get("moving_labels")
    builder.values["fixed"] = read_volume_node(fixed, "fixed volume")
    builder.values["moving"] = (read_local_volume if is_moving_local else read_volume_node)(moving, "moving volume")
    if fixed is moving:
        raise InputError("The fixed and the moving volume are the same node. Select two volumes.")
    for side, is_local in (("fixed", False), ("moving", is_moving_local)):
        builder.convert_mask(f"{side}_mask", f"{side}_segment", is_local=is_local)
        builder.convert_points(f"{side}_landmarks", is_local=is_local)
        builder.convert_node(f"{side}_labels", read_local_labels if is_local else read_world_labels)
    builder.convert_points("targets")
    builder.preserve_labels([moving])
    return DisplayConfig(
        title=f"{moving.GetName()} {task}",
        source_node_ids=list_node_ids([fixed, moving]),
        background_node_id=fixed.GetID(),
        label_source_ids=select_label_map_ids({"registered": moving, "labels": moving_labels}),
        magnification=builder.pop_magnification(),
    )
