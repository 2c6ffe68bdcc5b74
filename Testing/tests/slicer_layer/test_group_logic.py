"""Groups and sequences on a real MRML scene, checked against Slicer's own resampling."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from slicer.util import arrayFromTableColumn, arrayFromVolume, getNode

import regsure
from regsure.images.grid import Grid
from regsure.scene.group_logic import register_volumes
from regsure.scene.motion_logic import correct_sequence
from regsure.scene.nodes import add_node, read_volume_node
from regsure.scene.overlap_logic import match_transforms_to_volumes, quality_of_nodes
from scene_cases import (
    add_segmentation,
    add_sequence,
    add_shifted_frames,
    add_translation,
    add_volume,
    load_volume,
    make_oblique,
    resample_in_slicer,
    save_and_reopen_scene,
    set_parent,
    simulate_group,
)

IMAGES = [make_oblique(image) for image in simulate_group()[0]]
INTENSITY_TOLERANCE = 1e-3  # Intensities range from 0 to 2.


@pytest.mark.parametrize("model", ["elastic", "affine"])
def test_slicer_reproduces_a_group_before_and_after_saving_the_scene(scene, tmp_path, model):
    images = [IMAGES[0][:, :, ::-1], *IMAGES[1:]]  # The first is left-handed.
    volumes = [load_volume(image, tmp_path, f"head {index}") for index, image in enumerate(images)]
    shown = register_volumes(scene, volumes, model=model, aligned=True)
    template_grid = Grid.from_image(read_volume_node(shown.nodes["template"], "template"))
    assert template_grid.is_close_to(Grid.from_image(shown.result.template))
    assert np.array_equal(arrayFromVolume(shown.nodes["variance"]), sitk.GetArrayFromImage(shown.result.variance))
    assert ("poses" in shown.nodes) == (model == "affine")
    for _ in range(2):
        for name in ("head 0", "head 2"):
            transform, aligned = (getNode(f"Group {model} {name} {key}") for key in ("transform", "aligned"))
            expected, actual = resample_in_slicer(getNode(name), transform, aligned), arrayFromVolume(aligned)
            # ITK and VTK differ in the outermost half voxel of the source, where the pattern is almost 0.
            is_compared = (expected > 0) & (actual > 0.05) | (actual > 0.5)
            assert actual.max() > 1 and np.abs(expected - actual)[is_compared].max() < INTENSITY_TOLERANCE
            assert transform.GetNodeReference("RegSure.aligns") is getNode(name)
        save_and_reopen_scene(tmp_path)


def test_group_and_its_segmentations_are_read_as_displayed(scene):
    images = [sitk.Image(image) for image in IMAGES]
    images[1].SetOrigin(np.add(images[1].GetOrigin(), (40, 0, 0)))
    volumes = [add_volume(image, "head") for image in images]
    labels = [add_segmentation(rim=(image > 0.5) & (image <= 1.5), core=image > 1.5) for image in images]
    labels[0].GetSegmentation().GetNthSegment(1).SetColor(0.25, 0.5, 0.75)
    set_parent(add_translation(40, 0, 0), volumes[1], labels[1])
    shown = register_volumes(scene, volumes, labels=labels)
    expected_dice = regsure.overlap([(image > 0.5) + (image > 1.5) for image in IMAGES]).dice
    dice_before, dice_after = (
        arrayFromTableColumn(shown.nodes["overlap"], key)[0] for key in ("dice_before", "dice_after")
    )
    assert dice_before == pytest.approx(expected_dice, abs=1e-4) and dice_after > dice_before
    atlas, template = shown.nodes["atlas"], shown.nodes["template"]
    core_id = atlas.GetSegmentation().GetSegmentIdBySegmentName("core")
    assert atlas.GetSegmentation().GetSegment(core_id).GetColor() == (0.25, 0.5, 0.75)
    is_core = slicer.util.arrayFromSegmentBinaryLabelmap(atlas, core_id, template) > 0
    assert is_core.sum() > 100 and arrayFromVolume(shown.nodes["probability of core"])[is_core].min() >= 1 / 3

    # Model quality applies each transform on top of the volume's parent, in whichever order they are selected.
    reversed_transforms = [shown.nodes[f"{volume.GetName()} transform"] for volume in volumes[::-1]]
    transforms = match_transforms_to_volumes(volumes, reversed_transforms)
    actual = quality_of_nodes(scene, volumes, template, transforms=transforms, samples=20).result
    expected = regsure.model_quality(IMAGES, shown.result.transforms, shown.result.template, samples=20)
    assert actual.specificity == pytest.approx(expected.specificity, rel=0.02)


@pytest.mark.parametrize("model", ["elastic", "rigid"])
def test_corrected_sequence_plays_in_a_browser_before_and_after_saving_the_scene(scene, tmp_path, model):
    sequence, _ = add_sequence(add_shifted_frames(0, 3, -2, 1), "series")
    first = correct_sequence(scene, sequence, model=model, reference=0)
    node_count = scene.GetNumberOfNodes()
    nodes = correct_sequence(scene, sequence, model=model, reference=0, into=first.nodes).nodes
    assert scene.GetNumberOfNodes() == node_count
    assert arrayFromTableColumn(nodes["motion"], "shift A (mm)") == pytest.approx([0, 3, -2, 1], abs=0.4)
    assert list(arrayFromTableColumn(nodes["intensity"], "time (s)")) == [0, 1.5, 3, 4.5]
    assert nodes["motion plot"].GetNthPlotSeriesNode(2).GetYColumnName() == "shift A (mm)"
    assert nodes["time-intensity plot"].GetNthPlotSeriesNode(1).GetYColumnName() == "after"
    for _ in range(2):
        browser = getNode(f"series {model} browser")
        sequences = {node.GetName(): node for node in slicer.util.getNodesByClass("vtkMRMLSequenceNode")}
        corrected, transforms = (sequences[f"series {model} {key}"] for key in ("corrected", "transforms"))
        browser.SetSelectedItemNumber(1)
        assert corrected.GetNthIndexValue(1) == "1.5"
        frame = add_volume(read_volume_node(sequences["series"].GetNthDataNode(1), "frame"))
        corrected_frame = browser.GetProxyNode(corrected)
        expected = resample_in_slicer(frame, browser.GetProxyNode(transforms), corrected_frame)
        assert np.abs(expected - arrayFromVolume(corrected_frame))[0, 6:-6, 6:-6].max() < INTENSITY_TOLERANCE
        save_and_reopen_scene(tmp_path)


def test_unusable_groups_and_sequences_are_refused(scene):
    volume = add_volume(IMAGES[0])
    with pytest.raises(regsure.InputError, match="twice"):
        register_volumes(scene, [volume, volume])
    with pytest.raises(regsure.InputError, match="not a sequence of volumes"):
        correct_sequence(scene, add_node(scene, "vtkMRMLSequenceNode", "empty"))
