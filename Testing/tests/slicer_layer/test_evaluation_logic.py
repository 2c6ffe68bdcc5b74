"""Evaluation of transform nodes, on a real MRML scene and in the panel."""

import numpy as np
import pytest
import SimpleITK as sitk
from slicer.util import arrayFromTableColumn, arrayFromVolume

from panel_actions import apply_and_wait, get_slice_layers, select_item
from regsure import InputError
from regsure.images.grid import Grid, apply_affine
from regsure.scene.evaluation_logic import evaluate_nodes
from regsure.transforms.matrices import build_field_transform, build_linear_transform
from scans import simulate_head
from scene_cases import (
    SLICE_POINTS,
    SLICE_POSE,
    add_points,
    add_roi,
    add_segmentation,
    add_transform,
    add_volume,
    set_parent,
)

ERROR_MM = 8.0
WRONG_POSE = SLICE_POSE + np.outer([ERROR_MM, 0, 0, 0], [0, 0, 0, 1])


@pytest.fixture
def inputs(scene):
    """Two 2D heads with exact landmarks, by argument name."""
    return {
        "fixed": add_volume(simulate_head(2), "fixed"),
        "moving": add_volume(simulate_head(2, True), "moving"),
        "fixed_landmarks": add_points(SLICE_POINTS[:, :4]),
        "moving_landmarks": add_points(apply_affine(SLICE_POSE, SLICE_POINTS[:, :4]), "moving points"),
    }


@pytest.mark.parametrize("selection", ["selected", "parent", "selected parent"])
def test_error_is_the_same_however_the_transform_is_given(scene, inputs, selection):
    transform = add_transform(build_linear_transform(WRONG_POSE))
    inputs["moving_mask"] = add_roi(np.zeros(3), (200, 200, 10))
    if "parent" in selection:
        set_parent(transform, *(node for name, node in inputs.items() if name.startswith("moving")))
    shown = evaluate_nodes(scene, transform=transform if "selected" in selection else None, **inputs)
    assert shown.result.verdict != "ok"
    assert shown.result.landmark_errors == pytest.approx([ERROR_MM] * 4)
    assert np.median(arrayFromVolume(shown.nodes["error map"])) == pytest.approx(ERROR_MM, abs=1)


def test_folds_of_an_applied_grid_transform_are_found(scene, inputs):
    grid = Grid.from_image(sitk.JoinSeries([simulate_head(2)]))
    points = grid.compute_voxel_centres()
    displacements = apply_affine(SLICE_POSE, points) - points
    displacements[0] += 20 * np.exp(-(points**2).sum(axis=0) / 100)
    set_parent(
        add_transform(build_field_transform(displacements.reshape(3, *grid.shape), grid), grid), inputs["moving"]
    )
    with pytest.raises(InputError, match="moving points is not under transform"):
        evaluate_nodes(scene, **inputs)
    jacobian = arrayFromVolume(evaluate_nodes(scene, inputs["fixed"], inputs["moving"]).nodes["Jacobian"])
    assert jacobian.min() < 0 and np.median(jacobian) == pytest.approx(1, abs=0.01)


def test_resampled_labels_keep_their_node_class(scene, inputs):
    transform, fixed_mask, moving_mask = (
        add_transform(build_linear_transform(SLICE_POSE)),
        *(simulate_head(2, is_moved) > 0.3 for is_moved in (False, True)),
    )
    label_maps = add_volume(fixed_mask, kind="LabelMap"), add_volume(moving_mask, kind="LabelMap")
    for fixed_labels, moving_labels in (
        label_maps,
        (add_segmentation(head=fixed_mask), add_segmentation(head=moving_mask)),
    ):
        nodes = evaluate_nodes(
            scene, transform=transform, fixed_labels=fixed_labels, moving_labels=moving_labels, **inputs
        ).nodes
        assert nodes["labels"].GetClassName() == moving_labels.GetClassName()
        assert arrayFromTableColumn(nodes["overlap"], "dice")[0] > 0.9
    assert nodes["labels"].GetSegmentation().GetNthSegment(0).GetName() == "head"


def test_panel_shows_the_verdict_error_map_and_tre(open_panel, inputs, application):
    panel = open_panel("RegConfidence")
    select_item(panel.ui.mode, "Evaluate a transform")
    assert panel.ui.evaluationInputs.visible and not panel.ui.registrationInputs.visible
    panel.setValues(
        fixed=inputs["fixed"],
        moving=inputs["moving"],
        evaluatedTransform=add_transform(build_linear_transform(SLICE_POSE)),
        fixedTestLandmarks=inputs["fixed_landmarks"],
        movingTestLandmarks=inputs["moving_landmarks"],
        targets=inputs["fixed_landmarks"],
    )
    nodes = apply_and_wait(panel)
    assert panel.sharedUi.headlineLabel.text.startswith("OK") and "TRE at 4 landmarks" in panel.sharedUi.notesLabel.text
    assert get_slice_layers(application) == (inputs["fixed"], nodes["error map"])
    assert arrayFromTableColumn(nodes["targets"], "error radius, mm").max() < 0.5
