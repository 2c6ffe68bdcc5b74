"""Label fusion and atlas segmentation, on a real MRML scene and in the panels."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from panel_actions import apply_and_wait, get_status, select_item
from regsure.scene.fusion_logic import fuse_nodes
from scene_cases import add_segmentation, add_translation, add_volume, create_cube, set_parent, simulate_group


def read_segment(node, name, reference):
    segment_id = node.GetSegmentation().GetSegmentIdBySegmentName(name)
    return slicer.util.arrayFromSegmentBinaryLabelmap(node, segment_id, reference) > 0


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize("method", ["vote", "staple"])
def test_consensus_keeps_overlapping_segments_with_their_names_and_colours(scene, method):
    offsets = (-1, 0, 1)
    readers = [
        add_segmentation(liver=create_cube((2, 2, 3 + offset), 10), tumour=create_cube((5, 5 + offset, 6), 4))
        for offset in offsets
    ]
    readers[0].GetSegmentation().GetNthSegment(1).SetColor(0.25, 0.5, 0.75)
    reference = add_volume(create_cube(0))
    consensus = fuse_nodes(scene, readers, method, reference=reference).nodes["labels"]
    for name in ("liver", "tumour"):
        assert np.array_equal(read_segment(consensus, name, reference), read_segment(readers[1], name, reference))
    segmentation = consensus.GetSegmentation()
    assert segmentation.GetSegment(segmentation.GetSegmentIdBySegmentName("tumour")).GetColor() == (0.25, 0.5, 0.75)


def test_panel_fuses_label_maps_as_displayed(open_panel):
    truth = create_cube(3, label_value=7)
    displaced = sitk.Image(truth)
    displaced.SetOrigin(np.add(truth.GetOrigin(), (30, 0, 0)))
    maps = [add_volume(image, "reader", "LabelMap") for image in (truth, displaced, create_cube(8, label_value=7))]
    set_parent(add_translation(30, 0, 0), maps[1])
    panel = open_panel("RegOverlap")
    select_item(panel.ui.mode, "Fuse labels into a consensus")
    panel.ui.mapsAll.click()
    nodes = apply_and_wait(panel)
    assert np.array_equal(read_segment(nodes["labels"], "7", maps[0]), sitk.GetArrayFromImage(truth) > 0)
    assert panel.sharedUi.tableView.mrmlTableNode() is nodes["volumes"]


def test_panel_segments_a_volume_better_than_any_unregistered_atlas(open_panel):
    target, *atlases = simulate_group((56, 64), 4)[0]
    panel, volume = open_panel("GroupwiseReg"), add_volume(target, "target")
    select_item(panel.ui.mode, "Atlases: segment a volume")
    panel.setValues(segmentedVolume=volume, atlasVolumes=[add_volume(image, "atlas") for image in atlases])
    assert "one label map for each of the 3" in get_status(panel)
    panel.setValues(atlasLabels=[add_segmentation(core=image > 1.5) for image in atlases])
    result, truth = apply_and_wait(panel)["labels"], sitk.GetArrayFromImage(target) > 1.5
    best_unregistered_dice = max(compute_dice(sitk.GetArrayFromImage(image) > 1.5, truth) for image in atlases)
    assert compute_dice(read_segment(result, "core", volume)[0], truth) > best_unregistered_dice + 0.03
