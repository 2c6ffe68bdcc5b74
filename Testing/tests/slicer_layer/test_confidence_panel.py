"""RegConfidence's panel, and the behaviour that all panels share, on real Qt and a real scene."""

import gc
import os
import signal

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
import vtk
from slicer.util import arrayFromTableColumn

import regsure
from panel_actions import apply_and_wait, build_pending_request, get_slice_layers, get_status, select_item
from processes import wait_until
from regsure.cli import main
from scans import simulate_head
from scene_cases import SLICE_POINTS, add_points, add_segmentation, add_volume, save_and_reopen_scene
from stand_ins.pythonqt import unwrap_object
from worker_processes import is_running, wait_for_process_id

MOVING_NAME = "<b>moving</b> ü"


def add_pair():
    return add_volume(simulate_head(2), "fixed"), add_volume(simulate_head(2, True), MOVING_NAME)


@pytest.fixture
def panel(open_panel):
    """The panel with a pair of 2D heads selected."""
    panel = open_panel("RegConfidence")
    fixed, moving = add_pair()
    panel.ui.fixed.setCurrentNode(fixed)
    panel.ui.moving.setCurrentNode(moving)
    return panel


def test_status_names_what_apply_needs(open_panel, scene):
    fixed, moving = add_pair()
    panel = open_panel("RegConfidence")
    ui = panel.ui
    assert ui.advancedSection.collapsed and not panel.sharedUi.resultSection.visible
    for action, expected in (
        (lambda: None, "Select a fixed and a moving volume"),
        (lambda: ui.fixed.setCurrentNode(fixed), "Select a moving volume"),
        (lambda: ui.moving.setCurrentNode(fixed), "two different"),
        (lambda: ui.moving.setCurrentNode(moving), ""),
        (lambda: ui.fixedLandmarks.setCurrentNode(add_points(SLICE_POINTS)), "landmarks for both"),
        (lambda: scene.RemoveNode(ui.fixedLandmarks.currentNode()), ""),
        (lambda: panel.setValues(measure="mla"), "needs a prior"),
        (lambda: setattr(ui.prior, "currentPath", "prior.json"), ""),
        # The selector moves to an adjacent node, which must not become the input.
        (lambda: [add_volume(simulate_head(2), "other"), scene.RemoveNode(moving)], "Select a moving volume"),
    ):
        action()
        assert expected in get_status(panel)
        assert panel.sharedUi.applyButton.enabled == (not expected) == (not get_status(panel))
    assert ui.moving.currentNode() is None


def test_result_is_shown_and_survives_saving_the_scene(panel, application, tmp_path):
    ui, shared_ui, values = panel.ui, panel.sharedUi, panel.getValues()
    ui.level.value = 90.0
    ui.targets.setCurrentNode(add_points(SLICE_POINTS[:, :2]))
    shared_ui.outputDirectory.currentPath = str(tmp_path / "result")
    shared_ui.reportTitle.text = "Case 7"

    def get_modification_times():
        return [(node.GetMTime(), node.GetImageData().GetMTime()) for node in (values.fixed, values.moving)]

    modification_times = get_modification_times()
    nodes = apply_and_wait(panel)
    assert get_modification_times() == modification_times
    headline = shared_ui.headlineLabel.text
    assert headline.startswith("OK: typical error radius 0.") and headline.endswith("mm at 90%")
    assert "<title>Case 7: " in (tmp_path / "result" / "report.html").read_text("utf-8")
    saved_findings = regsure.load_result(tmp_path / "result").findings
    assert saved_findings and all(
        f"[{item.code}] {item.message}" in shared_ui.notesLabel.text for item in saved_findings
    )
    assert shared_ui.tableView.mrmlTableNode() is nodes["parameters"]
    assert arrayFromTableColumn(nodes["parameters"], "estimate")[2:5] == pytest.approx([7, -4.3, 6.1], abs=0.3)
    assert get_slice_layers(application) == (values.fixed, nodes["error map"])
    assert nodes["ellipsoids"].GetDisplayNode().GetVisibility2D()
    assert nodes["transform"].GetName() == f"{MOVING_NAME} rigid transform"
    select_item(shared_ui.viewChoice, "Registered")
    select_item(shared_ui.tableChoice, "Targets")
    assert get_slice_layers(application) == (values.fixed, nodes["registered"])
    assert shared_ui.tableView.mrmlTableNode() is nodes["targets"]

    save_and_reopen_scene(tmp_path)
    assert (ui.level.value, ui.moving.currentNode().GetName()) == (90, MOVING_NAME)
    assert shared_ui.headlineLabel.text == headline and shared_ui.applyButton.enabled
    slicer.mrmlScene.Clear(0)
    assert (ui.level.value, ui.fixed.currentNode(), shared_ui.resultSection.visible) == (95, None, False)


def test_report_exported_from_a_reopened_scene_equals_the_commands(panel, application, tmp_path):
    apply_and_wait(panel)
    save_and_reopen_scene(tmp_path)
    panel.sharedUi.reportTitle.text = "Case <7>"
    application.save_dialog_path = str(tmp_path / "my report")
    panel.sharedUi.exportButton.click()
    paths = [str(tmp_path / name) for name in ("fixed.nrrd", "moving.nrrd")]
    for path, is_moved in zip(paths, (False, True), strict=True):
        sitk.WriteImage(sitk.JoinSeries([simulate_head(2, is_moved)]), path)
    assert main(["rigid", *paths, "-o", str(tmp_path / "result"), "--title", "Case <7>", "-q"]) == 0
    assert (tmp_path / "my report.html").read_bytes() == (tmp_path / "result" / "report.html").read_bytes()
    panel.sharedUi.exportButton.click()
    assert "my report.html exists" in get_status(panel)


def test_same_inputs_replace_their_result_and_other_inputs_do_not(panel, scene):
    first = apply_and_wait(panel)
    display_node = first["error map"].GetDisplayNode()
    panel.ui.makeVolumes.checked = False
    second = apply_and_wait(panel)
    assert second["transform"] is first["transform"]
    assert not scene.IsNodePresent(first["error map"]) and not scene.IsNodePresent(display_node)
    noise = sitk.GetImageFromArray(np.random.default_rng(0).random((112, 112), np.float32))
    noise.CopyInformation(simulate_head(2))
    panel.ui.fixed.setCurrentNode(add_volume(noise, "noise"))
    third = apply_and_wait(panel)
    assert third["transform"] is not second["transform"] and second["transform"].GetAttribute("RegSure.verdict") == "ok"
    assert panel.sharedUi.headlineLabel.text.startswith("Failed")


@pytest.mark.parametrize("release", ["close the scene", "delete the volumes"])
def test_panel_does_not_keep_the_voxels_of_removed_inputs(panel, scene, release):
    apply_and_wait(panel)
    references = [vtk.vtkWeakReference(), vtk.vtkWeakReference()]
    for reference, name in zip(references, ("fixed", "moving"), strict=True):
        reference.Set(getattr(panel.getValues(), name))
        assert reference.Get() is not None
    if release == "close the scene":
        scene.Clear(0)
    else:
        for reference in references:
            scene.RemoveNode(reference.Get())
    gc.collect()
    assert [reference.Get() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("interruption", "message"),
    [("cancel", "Cancelled"), ("close", "Select"), ("kill", "stopped unexpectedly"), ("quit", "")],
)
def test_interrupted_job_leaves_no_process_directory_or_node(panel, scene, application, interruption, message):
    node_count = scene.GetNumberOfNodes()
    panel.sharedUi.applyButton.click()
    directory = panel.jobController.worker.directory
    process_id = wait_for_process_id(directory)
    {
        "cancel": panel.sharedUi.cancelButton.click,
        "close": lambda: scene.Clear(0),
        "kill": lambda: [os.kill(process_id, signal.SIGKILL), panel.jobController.waitForJob()],
        "quit": application.modules["RegConfidence"].widget.cleanup,
    }[interruption]()
    assert not is_running(process_id) and not directory.exists() and panel.jobController.worker is None
    assert message in get_status(panel) and scene.GetNumberOfNodes() <= node_count
    assert panel.sharedUi.applyButton.enabled == (interruption in ("cancel", "kill"))


def test_progress_bar_and_status_follow_the_worker(panel, application):
    panel.sharedUi.applyButton.click()
    worker = panel.jobController.worker
    wait_until(worker.has_exited)
    worker.has_exited = lambda: False  # Keeps the panel at the worker's last update, however fast the job was.
    wait_until(lambda: application.processEvents() or panel.sharedUi.progressBar.value > 90)
    assert get_status(panel) == "Computing the maps and the report..." and not panel.ui.fixed.enabled
    del worker.has_exited
    panel.jobController.waitForJob()
    assert panel.ui.fixed.enabled and not get_status(panel)


def test_segment_selector_and_input_errors(panel):
    ui, image = panel.ui, sitk.JoinSeries([simulate_head(2)])
    masks = add_segmentation("masks", **{"head": image > 0.3, "<i>nothing": None})
    assert unwrap_object(ui.fixedSegment).isHidden()
    ui.fixedMask.setCurrentNode(masks)
    assert not unwrap_object(ui.fixedSegment).isHidden()
    select_item(ui.fixedSegment, "<i>nothing")
    panel.sharedUi.applyButton.click()
    assert get_status(panel).startswith("The fixed mask (masks) is empty.") and panel.jobController.worker is None
    masks.RemoveSegment(masks.GetSegmentation().GetNthSegmentID(1))
    panel.updateWidgets()
    assert ui.fixedSegment.currentText == "(a deleted segment)"
    select_item(ui.fixedSegment, "head")
    mask = build_pending_request(panel).flag_values["fixed_mask"]
    assert sitk.GetArrayFromImage(mask).sum() == sitk.GetArrayFromImage(image > 0.3).sum()
    ui.fixedMask.setCurrentNode(None)
    ui.moving.setCurrentNode(add_volume(image * 0, "blank"))
    assert not apply_and_wait(panel) and "moving image" in get_status(panel) and "Traceback" not in get_status(panel)


def test_settings_from_a_later_release_are_reset(panel, tmp_path):
    panel.ui.level.value = 80.0
    slicer.util.getModuleWidget("RegConfidence").logic.getParameterNode().SetParameter("FormatVersion", "99")
    save_and_reopen_scene(tmp_path)
    assert "later RegSure" in get_status(panel)
    assert (panel.ui.level.value, panel.ui.fixed.currentNode()) == (95, None)
