"""RegOverlap's panel, on real Qt and a real scene."""

import pytest
from slicer.util import arrayFromTableColumn, arrayFromVolume

import regsure
from panel_actions import apply_and_wait, build_pending_request, get_slice_layers, get_status, select_item
from scene_cases import add_segmentation, add_volume, create_cube, save_and_reopen_scene


def test_overlap_of_ticked_maps_gives_tables_a_map_and_a_curve(open_panel, application, application_logic, tmp_path):
    images = [create_cube(start) for start in (2, 3, 4)]
    maps = [add_volume(image, f"reader {index}", "LabelMap") for index, image in enumerate(images)]
    panel = open_panel("RegOverlap")
    panel.ui.maps.check(maps[1])
    assert "two or more" in get_status(panel) and panel.ui.overlapInputs.visible and not panel.ui.qualityInputs.visible
    panel.ui.mapsAll.click()
    assert panel.getValues().maps == maps
    select_item(panel.ui.weighting, "Each voxel equally")
    nodes, expected = apply_and_wait(panel), regsure.overlap(images, "volume", pairwise=True)
    assert panel.sharedUi.headlineLabel.text.startswith(f"Tanimoto {expected.tanimoto:.4f}")
    assert panel.sharedUi.tableView.mrmlTableNode() is nodes["labels"]
    assert arrayFromTableColumn(nodes["pairwise"], "reader 2")[:2] == pytest.approx(expected.pairwise[:2, 2])
    assert nodes["disagreement"] in get_slice_layers(application) and arrayFromVolume(nodes["disagreement"]).max() > 0
    assert application_logic.GetSelectionNode().GetActivePlotChartID() == nodes["tolerance curve"].GetID()
    save_and_reopen_scene(tmp_path)
    assert [node.GetName() for node in panel.ui.maps.checkedNodes()] == ["reader 0", "reader 1", "reader 2"]
    panel.ui.mapsAll.click()  # Every input is ticked already, and the disagreement map is an output.
    assert not panel.ui.maps.checkedNodes()


def test_two_segments_of_one_segmentation_are_compared(open_panel):
    node = add_segmentation(GTV=create_cube(4, 4), liver=create_cube(2, 10), GTV_Mass=create_cube((4, 4, 5), 4))
    panel = open_panel("RegOverlap")
    select_item(panel.ui.mode, "Compare two segments")
    panel.ui.firstSegmentation.setCurrentNode(node)
    panel.ui.secondSegmentation.setCurrentNode(node)
    assert "two different segments" in get_status(panel)
    select_item(panel.ui.firstSegment, "GTV")
    select_item(panel.ui.secondSegment, "GTV_Mass")
    table = apply_and_wait(panel)["labels"]
    assert arrayFromTableColumn(table, "dice") == pytest.approx([0.75])
    assert arrayFromTableColumn(table, "hausdorff_mm") == pytest.approx([1.0])


def test_label_mapping_is_split_into_rows(open_panel):
    panel = open_panel("RegOverlap")
    panel.setValues(maps=[add_segmentation(GTV=create_cube(4)), add_segmentation(GTV_Mass=create_cube(4))])
    panel.ui.labelMapping.text = "GTV=GTV_Mass; 1,2=7"
    assert build_pending_request(panel).flag_values["label_mapping"] == ["GTV=GTV_Mass", "1,2=7"]
