"""Operates a panel as a user does."""

import slicer

from stand_ins.pythonqt import unwrap_object


def select_item(combo_box, text):
    """Select an item as a click does, which unlike a script also emits ``activated``."""
    index = [combo_box.itemText(index) for index in range(combo_box.count)].index(text)
    combo_box.currentIndex = index
    unwrap_object(combo_box).activated.emit(index)


def get_status(panel):
    return panel.sharedUi.statusLabel.text


def apply_and_wait(panel):
    """Click Apply, wait for the job, and return the result's nodes."""
    ui = panel.sharedUi
    ui.applyButton.click()
    assert ui.progressRow.visible and not ui.applyButton.enabled, get_status(panel)
    panel.jobController.waitForJob()
    assert not ui.progressRow.visible
    return panel.resultView.getNodes()


def build_pending_request(panel):
    """Return the request that Apply would submit."""
    job = panel.prepareJob(panel.getValues())
    return job.buildRequest(job.arguments)


def get_slice_layers(application):
    """Return the background and the foreground volume of the red slice view."""
    composite_node = application.views["Red"].GetSliceCompositeNode()
    node_ids = composite_node.GetBackgroundVolumeID(), composite_node.GetForegroundVolumeID()
    return tuple(slicer.mrmlScene.GetNodeByID(node_id or "") for node_id in node_ids)
