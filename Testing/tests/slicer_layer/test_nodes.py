"""Conversion of nodes, checked against Slicer and ITK."""

import numpy as np
import pytest
import SimpleITK as sitk
from slicer.util import arrayFromVolume

from regsure import InputError
from regsure.core.verdict import Finding, FindingCode, Verdict
from regsure.images.grid import Grid
from regsure.scene.field_sampling import sample_ras_displacements
from regsure.scene.node_content import SceneOutput, VolumeContent
from regsure.scene.node_writer import write_nodes
from regsure.scene.nodes import read_volume_node
from regsure.scene.output_builder import format_finding
from regsure.scene.request_builder import read_mask_node
from regsure.scene.sequences import read_sequence_frames
from regsure.transforms.matrices import build_field_transform, map_points
from scene_cases import (
    LPS_TO_RAS,
    OBLIQUE_DIRECTION,
    add_roi,
    add_segmentation,
    add_sequence,
    add_shifted_frames,
    add_transform,
    add_translation,
    add_volume,
    create_cube,
    set_parent,
)

ROTATION = sitk.AffineTransform(OBLIQUE_DIRECTION, (1, 2, 3), (30, -200, 12))
GRID = Grid.from_image(create_cube(0))


@pytest.mark.parametrize("field_start", [-3.1, 2.2])
@pytest.mark.parametrize("is_field_first", [True, False])
def test_sampled_displacements_equal_itks_inside_and_outside_the_field(field_start, is_field_first):
    field_grid = GRID.regrid((5, 9, 4), np.full(3, field_start), np.array([2.0, 3.0, 2.5]))
    field = build_field_transform(np.random.default_rng(0).normal(size=(3, *field_grid.shape)), field_grid)
    transform = sitk.CompositeTransform([ROTATION, field] if is_field_first else [field, ROTATION])
    expected = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *GRID.get_itk_geometry())
    actual = sample_ras_displacements(transform, GRID)
    np.testing.assert_allclose(actual, sitk.GetArrayFromImage(expected) * LPS_TO_RAS, atol=1e-4)


def test_elastic_transform_is_sampled_without_itks_slow_filter(monkeypatch):
    field = build_field_transform(np.ones((3, *GRID.shape)), GRID)
    monkeypatch.delattr(sitk, "TransformToDisplacementField")
    displacements = sample_ras_displacements(sitk.CompositeTransform([sitk.AffineTransform(3), field]), GRID)
    np.testing.assert_allclose(displacements, np.broadcast_to(LPS_TO_RAS, displacements.shape), atol=1e-5)


def test_mask_is_one_segment_or_all(scene):
    liver, spleen = create_cube(2, 10), create_cube(9)
    node = add_segmentation(liver=liver, spleen=spleen, cyst=None)
    liver_id = node.GetSegmentation().GetNthSegmentID(0)
    for segment, expected in ((None, liver | spleen), ("spleen", spleen), (liver_id, liver)):
        mask = sitk.Resample(read_mask_node(node, "mask", segment), liver, interpolator=sitk.sitkNearestNeighbor)
        assert np.array_equal(sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(expected))
    for segment, message in (("cyst", "is empty"), ("kidney", "Choose one of: liver, spleen, cyst")):
        with pytest.raises(InputError, match=message):
            read_mask_node(node, "mask", segment)


@pytest.mark.parametrize("scale", [1.0, 0.8])
def test_roi_mask_is_the_box_under_its_parent_transform(scene, scale):
    roi = add_roi(GRID.centre, (7.0, 11.0, 15.0))
    world_to_roi = sitk.Similarity3DTransform(scale, (1, 2, 3), 0.6, (1, 0, 2), GRID.centre.tolist())
    set_parent(add_transform(world_to_roi), roi)
    mask = sitk.Resample(read_mask_node(roi, "mask"), create_cube(0), interpolator=sitk.sitkNearestNeighbor)
    offsets = map_points(world_to_roi, GRID.compute_voxel_centres()).T - GRID.centre
    expected = (np.abs(offsets) < np.array(roi.GetSize()) / 2).all(axis=1)
    assert 200 < sum(expected) < GRID.size / 2
    assert np.array_equal(sitk.GetArrayFromImage(mask).ravel(), expected)


def test_unusable_masks_are_refused(scene):
    empty_roi, inverted_roi = add_roi(np.zeros(3), (0, 0, 0)), add_roi(np.zeros(3), (5, 5, 5))
    inverted_roi.SetInsideOut(True)
    for node, message in ((empty_roi, "ROI of size"), (inverted_roi, "inside-out"), ("mask.nrrd", r"\(a str\) is not")):
        with pytest.raises(InputError, match=message):
            read_mask_node(node, "mask")


def test_colour_volume_under_a_shear_stays_colour(scene):
    colours = np.broadcast_to(np.array([200, 90, 7], np.uint8), (*GRID.shape, 3)).copy()
    node = add_volume(GRID.create_image(colours), kind="Vector")
    set_parent(add_transform(sitk.AffineTransform((1, 0.3, 0, 0, 1, 0, 0, 0, 1), (0, 0, 0))), node)
    voxels = sitk.GetArrayFromImage(read_volume_node(node, "volume"))
    assert np.unique(voxels.reshape(-1, 3), axis=0).tolist() == [[0, 0, 0], [200, 90, 7]]


@pytest.mark.parametrize(("background", "expected"), [(-990, -1000), (10, 0)])
def test_missing_voxels_become_air_in_a_ct_and_zero_otherwise(scene, background, expected):
    voxels = np.random.default_rng(0).normal(background, 5, GRID.shape).astype(np.float32)
    voxels[4:12], voxels[0] = 40, np.nan
    nodes = write_nodes(scene, SceneOutput("Test", {"volume": VolumeContent(GRID.create_image(voxels))}))
    assert (arrayFromVolume(nodes["volume"])[0] == expected).all()


def test_frames_follow_a_parent_transform_that_plays_with_them(scene):
    sequence, browser = add_sequence(add_shifted_frames(0, 0, 0), "series")
    transforms, _ = add_sequence([add_translation(offset, 0, 0) for offset in (0, 5, 9)], "transforms", browser)
    set_parent(browser.GetProxyNode(transforms), browser.GetProxyNode(sequence))
    browser.SetSelectedItemNumber(1)
    origins = np.array([frame.GetOrigin()[0] for frame in read_sequence_frames(sequence)])
    assert origins - origins[0] == pytest.approx([0, -5, -9])
    assert browser.GetSelectedItemNumber() == 1


def test_exception_while_writing_leaves_no_node(scene):
    node_count = scene.GetNumberOfNodes()
    with pytest.raises(ZeroDivisionError):
        write_nodes(scene, SceneOutput("Test", {"valid": VolumeContent(create_cube(0)), "invalid": lambda: 1 / 0}))
    assert scene.GetNumberOfNodes() == node_count


def test_finding_is_shown_with_its_code_and_its_position_in_ras():
    finding = Finding(FindingCode.FOLDING, Verdict.CHECK, "It folds.", {"x_mm": 1.0, "y_mm": -2.0, "z_mm": 3.0})
    assert format_finding(finding) == "[folding] It folds. In Slicer, that is (-1, 2, 3) mm RAS."
