"""GroupwiseReg's panel, on real Qt and a real scene."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from slicer.util import arrayFromTableColumn, arrayFromVolume, getNode

from panel_actions import apply_and_wait, build_pending_request, get_slice_layers, get_status, select_item
from scans import simulate_head
from scene_cases import (
    SLICE_POINTS,
    add_points,
    add_roi,
    add_segmentation,
    add_sequence,
    add_shifted_frames,
    add_volume,
    map_in_slicer,
    simulate_group,
)


def test_corrected_sequence_is_shown_and_its_saved_result_gives_new_curves(open_panel, application, tmp_path):
    sequence, _ = add_sequence(add_shifted_frames(0, 2, 1), "series")
    panel = open_panel("GroupwiseReg")
    select_item(panel.ui.mode, "Sequence: correct its motion")
    panel.ui.sequence.setCurrentNode(sequence)
    select_item(panel.ui.model, "Affine")
    assert "elastic or the rigid" in get_status(panel) and not panel.sharedUi.applyButton.enabled
    select_item(panel.ui.model, "Rigid")
    panel.ui.referenceFrame.value = 3
    assert "frames 0 to 2" in get_status(panel) and not panel.sharedUi.applyButton.enabled
    panel.ui.referenceFrame.value = 2
    panel.sharedUi.outputDirectory.currentPath = str(tmp_path / "motion")
    nodes = apply_and_wait(panel)
    assert application.toolbar_browser is nodes["browser"] is getNode("series rigid browser")
    assert get_slice_layers(application) == (nodes["browser"].GetProxyNode(nodes["corrected"]), None)
    assert arrayFromTableColumn(nodes["motion"], "mean (mm)")[2] < 1e-6
    assert arrayFromTableColumn(nodes["motion"], "framewise displacement (mm)")[1:] == pytest.approx([2, 1], abs=0.2)

    head, reference_frame = simulate_head(2), arrayFromVolume(sequence.GetNthDataNode(2))[0]
    masks = {"head": head > 0.3, "bright": head > 0.7}  # They overlap.
    select_item(panel.ui.mode, "Saved motion result: new curves")
    panel.setValues(region=add_segmentation(**masks), motionDirectory=tmp_path / "motion", outputDirectory="")
    curves = apply_and_wait(panel)["intensity"]
    for name, mask in masks.items():
        expected = reference_frame[sitk.GetArrayFromImage(mask) > 0].mean()
        assert arrayFromTableColumn(curves, f"{name} after") == pytest.approx([expected] * 3, rel=0.02)


def test_group_options_reach_the_job_and_its_saved_template_can_be_extended(open_panel, tmp_path):
    panel = open_panel("GroupwiseReg")
    for index, name in enumerate("abc"):
        image = simulate_head(2, index > 0, seed=index)
        panel.ui.volumes.check(add_volume(image, name))
        panel.ui.labelMaps.check(add_volume(image > 0.3, f"{name} labels", "LabelMap"))
        panel.ui.masks.check(add_volume(image > -1, f"{name} mask", "LabelMap"))
        assert panel.sharedUi.applyButton.enabled == (index > 0)
    select_item(panel.ui.model, "Rigid")
    select_item(panel.ui.measure, "Normalised cross-correlation")
    panel.setValues(makeAligned=True, targets=add_points(SLICE_POINTS[:, :2]), outputDirectory=tmp_path / "group")
    nodes = apply_and_wait(panel)
    assert {"template", "variance", "poses", "atlas", "c transform", "c aligned"} <= set(nodes), get_status(panel)
    assert arrayFromTableColumn(nodes["overlap"], "dice_after")[0] > 0.9
    assert "Label maps were paired in order: a labels with a" in panel.sharedUi.notesLabel.text
    assert ">ncc<" in nodes["report"].GetText()
    assert nodes["targets"].GetNumberOfRows() == 3 * 2 and arrayFromVolume(nodes["error map"]).min() > 0

    new_volume = add_volume(simulate_head(2, seed=5), "d")  # In the same pose as the member a.
    select_item(panel.ui.mode, "Saved template: add volumes")
    panel.setValues(groupDirectory=tmp_path / "group", volumes=[new_volume], labelMaps=[], masks=[], outputDirectory="")
    extended = apply_and_wait(panel)
    assert extended["d transform"].GetNodeReference("RegSure.aligns") is new_volume
    assert extended["a transform"].GetNodeReference("RegSure.aligns") is None
    expected = map_in_slicer(nodes["a transform"], SLICE_POINTS)
    np.testing.assert_allclose(map_in_slicer(extended["d transform"], SLICE_POINTS), expected, atol=0.15)


def test_elastic_pair_keeps_a_rigid_region_and_gives_radii_in_mm(open_panel):
    fixed, moving = (add_volume(image) for image in simulate_group((56, 64))[0][:2])
    targets = np.array([[28.0, 36, 30], [24, 26, 32], [0, 0, 0]])
    panel = open_panel("GroupwiseReg")
    select_item(panel.ui.mode, "Pair: align one volume to another")
    select_item(panel.ui.linearStage, "None")
    panel.setValues(fixed=fixed, moving=moving, targets=add_points(targets))
    panel.ui.rigidMask.setCurrentNode(add_roi(np.array([32.0, 28, 0]), (16, 16, 4)))
    assert build_pending_request(panel).flag_values["linear"] == "none"
    nodes = apply_and_wait(panel)
    jacobian = arrayFromVolume(nodes["Jacobian"])[0]
    assert np.abs(jacobian[23:34, 27:38] - 1).max() < 0.05 < jacobian.std()
    edge_lengths = [
        np.linalg.norm(np.diff(points), axis=0) for points in (targets, map_in_slicer(nodes["transform"], targets))
    ]
    np.testing.assert_allclose(*edge_lengths, rtol=0.02)
    assert slicer.modules.colors.logic().GetColorLegendDisplayNode(nodes["uncertainty"]).GetTitleText().endswith("mm")
    assert (arrayFromTableColumn(nodes["targets"], "error radius, mm") > 0).all() and "ellipsoids" in nodes
