"""Evaluation of any transform node between two volume nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.errors import InputError
from ..core.progress import ProgressCallback
from ..images.grid import Grid
from ..images.pyramid import limit_grid_size
from ..images.resampling import Interpolation
from .confidence_logic import convert_pair_arguments
from .console import SceneResult, run_in_scene
from .job_request import JobRequest
from .nodes import Node, Scene, collect_nodes, is_transformed_by, read_transform_node, validate_node_class
from .request_builder import RequestBuilder


def evaluate_nodes(
    scene: Scene,
    fixed: Node,
    moving: Node,
    transform: Node | None = None,
    *,
    fixed_mask: Node | None = None,
    fixed_segment: str | None = None,
    moving_mask: Node | None = None,
    moving_segment: str | None = None,
    fixed_landmarks: Node | None = None,
    moving_landmarks: Node | None = None,
    fixed_labels: Node | None = None,
    moving_labels: Node | None = None,
    targets: Node | None = None,
    level: float = 0.95,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    magnification: float | None = None,
    into: Mapping[str, Node] | None = None,
    progress: ProgressCallback | None = None,
) -> SceneResult:
    """Give the verdict and the error map of an alignment that any tool made. No input is modified.

    Parameters
    ----------
    fixed, moving : vtkMRMLVolumeNode
    transform : vtkMRMLTransformNode, optional
        The node that aligns the moving volume as its parent. By default the volumes are evaluated as displayed. If
        the moving volume is under the evaluated transform, its mask, landmarks and labels must be under it too.
    fixed_mask, moving_mask : volume, segmentation or markups ROI, optional
        The regions to compare.
    fixed_segment, moving_segment : str, optional
        One segment of a mask, by name or ID. By default all segments are used.
    fixed_landmarks, moving_landmarks : vtkMRMLMarkupsNode, optional
        Corresponding points, in the same order, at which the TRE is measured.
    fixed_labels, moving_labels : segmentation or label map volume, optional
        Labels whose overlap is measured. The moving ones are also resampled onto the fixed volume.
    targets : vtkMRMLMarkupsNode, optional
        Points of the fixed volume, each of which gets an error radius and an error ellipsoid.
    level, interpolation, transform_only
        As in `regsure.evaluate_registration`.
    magnification : float, optional
        The scale of the error ellipsoids. By default the largest semi-axis is drawn at most 10 mm long.
    into : dict, optional
        The ``nodes`` of an earlier call, to fill again.
    progress : callable, optional
        Called with the completed fraction and the current step. Returning ``False`` cancels the call.

    Returns
    -------
    SceneResult
        Its ``nodes`` include ``"error map"`` and ``"Jacobian"``.

    Examples
    --------
    >>> RegConfidenceLogic().evaluate(getNode("MR"), getNode("PET")).nodes["error map"].GetName()
    'PET evaluation error map'
    """
    return run_in_scene(build_evaluation_request, locals())


def build_evaluation_request(arguments: Mapping[str, Any]) -> JobRequest:
    """Copy the inputs of an evaluation. ``arguments`` are named as in `evaluate_nodes`."""
    moving, transform = arguments["moving"], arguments.get("transform")
    validate_node_class(moving, "moving volume", "a volume", "vtkMRMLVolumeNode")
    # A transform that is already applied is passed on as a transform, so that its Jacobian and folds are evaluated.
    is_applied = transform is None or is_transformed_by(moving, transform)
    if is_applied:
        transform = moving.GetParentTransformNode()
        _validate_moving_nodes(arguments, transform)
    builder = RequestBuilder({**arguments, "transform": transform})
    display = convert_pair_arguments(builder, "evaluation", is_moving_local=is_applied and transform is not None)
    field_grid = limit_grid_size(Grid.from_image(builder.values["fixed"]))
    builder.convert_node("transform", lambda node, input_name: read_transform_node(node, input_name, field_grid))
    return builder.build_request("evaluate", display)


def _validate_moving_nodes(arguments: Mapping[str, Any], parent: Node | None) -> None:
    """Refuse a node that is not under ``parent``: it could describe the volume either before or after the transform."""
    for node in collect_nodes([value for name, value in arguments.items() if name.startswith("moving_")]):
        if parent is not None and node.IsA("vtkMRMLTransformableNode") and node.GetParentTransformNode() is not parent:
            raise InputError(
                f"{node.GetName()} is not under {parent.GetName()}, as the moving volume is. Put it there, or take the "
                "volume out of the transform."
            )
