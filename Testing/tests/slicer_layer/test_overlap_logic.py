"""Overlap and model quality on a real MRML scene."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
import vtk
from pytest import approx
from slicer.util import arrayFromTableColumn, arrayFromVolume

import regsure
from regsure.images.grid import Grid
from regsure.scene.nodes import add_node
from regsure.scene.overlap_logic import overlap_of_nodes, quality_of_nodes
from scene_cases import (
    add_roi,
    add_segmentation,
    add_transform,
    add_translation,
    add_volume,
    create_cube,
    set_parent,
    simulate_group,
)

LIVER, TUMOUR = create_cube(2, 10), create_cube(4, 4)
GRID = Grid.from_image(LIVER)
VOXEL_VOLUME_MM3 = GRID.spacing.prod()
LABEL_MAPS = [create_cube(start) + create_cube((9, 9 + start, 10), 5, 2) for start in (1, 2, 3)]


def get_tanimoto_by_name(result):
    return {row.name: row.tanimoto for row in result.labels}


def add_label_map(image):
    return add_volume(image, "labels", "LabelMap")


def test_layered_segmentations_match_by_name_as_their_files_do(scene, tmp_path):
    nodes = [
        add_segmentation(liver=LIVER, tumour=TUMOUR, cyst=None),
        add_segmentation(tumour=create_cube((4, 4, 5), 4), liver=LIVER),
    ]
    assert nodes[0].GetSegmentation().GetNumberOfLayers() == 2
    result = overlap_of_nodes(scene, nodes).result
    assert get_tanimoto_by_name(result) == {"liver": 1, "tumour": 0.6}
    assert (result.absent, result.fuzzy) == (("cyst",), False)
    paths = [tmp_path / f"{index}.seg.nrrd" for index in range(2)]
    for node, path in zip(nodes, paths, strict=True):
        node.AddDefaultStorageNode(str(path))
        assert node.GetStorageNode().WriteData(node)
    assert get_tanimoto_by_name(regsure.overlap(paths)) == get_tanimoto_by_name(result)


def test_tables_map_and_chart_are_created_and_refilled(scene):
    nodes = [add_label_map(image) for image in LABEL_MAPS]
    shown = overlap_of_nodes(scene, nodes, tolerance=2.0)
    expected = regsure.overlap(LABEL_MAPS, disagreement=True)
    assert arrayFromTableColumn(shown.nodes["labels"], "dice") == approx([row.dice for row in expected.labels])
    assert arrayFromVolume(shown.nodes["disagreement"]) == approx(sitk.GetArrayFromImage(expected.disagreement))
    assert shown.nodes["tolerance curve"].GetPlotSeriesNode().GetTableNode() is shown.nodes["tolerance"]
    node_count = scene.GetNumberOfNodes()
    refilled = overlap_of_nodes(scene, nodes, into=shown.nodes, tolerance=1.0, labels=[2])
    assert refilled.nodes["labels"].GetNumberOfRows() == 1
    with pytest.raises(regsure.Cancelled):
        overlap_of_nodes(scene, nodes, progress=lambda *_: False)
    assert scene.GetNumberOfNodes() == node_count


def test_exported_label_map_matches_its_segmentation_through_its_colour_table(scene):
    segmentation = add_segmentation(**{"left lung": create_cube(1), "heart": create_cube(8)})
    exported = add_node(scene, "vtkMRMLLabelMapVolumeNode", "exported")
    assert slicer.vtkSlicerSegmentationsModuleLogic.ExportAllSegmentsToLabelmapNode(segmentation, exported)
    assert get_tanimoto_by_name(overlap_of_nodes(scene, [segmentation, exported]).result) == {
        "heart": 1,
        "left lung": 1,
    }
    unnamed = add_label_map(create_cube(1) + create_cube(8, label_value=2))
    with pytest.raises(regsure.InputError, match=r"colour.table"):
        overlap_of_nodes(scene, [segmentation, unnamed])
    colour_table = exported.GetDisplayNode().GetColorNode()
    assert overlap_of_nodes(scene, [segmentation, unnamed], colour_table=colour_table).result.tanimoto == 1


def test_scalar_volume_is_a_fuzzy_label_and_a_segment_or_roi_is_a_mask(scene):
    memberships = 0.25 * sitk.Cast(LIVER, sitk.sitkFloat32) + 0.5 * sitk.Cast(TUMOUR, sitk.sitkFloat32)
    nodes = [add_segmentation(liver=LIVER), add_volume(memberships)]
    masks = add_segmentation(all=LIVER, core=TUMOUR)
    assert overlap_of_nodes(scene, nodes, mask=masks, mask_segment="core").result.tanimoto == 0.75
    roi = add_roi(GRID.compute_points(np.full((3, 1), 5.5))[:, 0], (2.5, 2.5, 2.5))  # Inside the tumour.
    assert overlap_of_nodes(scene, nodes, mask=roi).result.tanimoto == 0.75


@pytest.mark.parametrize("is_linear", [True, False])
def test_parent_transform_is_applied_with_partial_volumes(scene, is_linear):
    fixed, moving = add_segmentation(tumour=TUMOUR), add_segmentation(tumour=create_cube((4, 4, 12), 4))
    shift = sitk.TranslationTransform(3, (7.5 * GRID.to_physical[:3, 2]).tolist())
    field_grid = GRID.regrid((12, 12, 12), (-14, -14, -14), 4)
    field = sitk.TransformToDisplacementField(shift, sitk.sitkVectorFloat64, *field_grid.get_itk_geometry())
    set_parent(add_transform(shift if is_linear else sitk.DisplacementFieldTransform(field), field_grid), moving)
    result = overlap_of_nodes(scene, [fixed, moving]).result
    assert result.tanimoto == approx(3.5 / 4.5, abs=1e-4)
    assert result.labels[0].volumes == approx([64 * VOXEL_VOLUME_MM3] * 2, rel=1e-4)


def test_intensity_volumes_follow_their_label_maps(scene):
    ramp = GRID.create_image(np.indices(GRID.shape)[2] ** 2.0)
    labels, images = [add_label_map(image) for image in LABEL_MAPS[:2]], [add_volume(ramp), add_volume(ramp)]
    set_parent(parent := add_translation(1.0, 0.5, 0), labels[1])
    with pytest.raises(regsure.InputError, match="not under the transform of its label map"):
        overlap_of_nodes(scene, labels, images=images, weighting="complexity")
    set_parent(parent, images[1])
    shift = sitk.TranslationTransform(3, (1.0, 0.5, 0))
    expected = regsure.overlap(LABEL_MAPS[:2], "complexity", images=[ramp, ramp], transforms=shift)
    actual = overlap_of_nodes(scene, labels, images=images, weighting="complexity").result
    assert actual.tanimoto == approx(expected.tanimoto, rel=1e-3)


def test_surface_segmentation_is_converted_without_being_modified(scene):
    node, box, triangles = add_segmentation(), vtk.vtkCubeSource(), vtk.vtkTriangleFilter()
    box.SetBounds(0.5, 6.5, 0.5, 6.5, 0.5, 6.5)
    triangles.SetInputConnection(box.GetOutputPort())
    triangles.Update()
    node.GetSegmentation().SetSourceRepresentationName("Closed surface")
    node.SetReferenceImageGeometryParameterFromVolumeNode(add_volume(sitk.Image((20, 18, 16), sitk.sitkUInt8)))
    node.AddSegmentFromClosedSurfaceRepresentation(triangles.GetOutput(), "box")
    assert overlap_of_nodes(scene, [node, node]).result.labels[0].volumes == approx((216, 216))
    assert not node.GetSegmentation().ContainsRepresentation("Binary labelmap")


def test_quality_of_parented_volumes_equals_the_librarys_and_ranks_registrations(scene):
    images, transforms, template = simulate_group()
    volumes, template_node = [add_volume(image) for image in images], add_volume(template)
    parents = [add_transform(transform, Grid.from_image(template)) for transform in transforms]
    for volume, parent in zip(volumes, parents, strict=True):
        set_parent(parent, volume)
    shown = quality_of_nodes(scene, volumes, template_node, samples=20)
    expected = regsure.model_quality(images, transforms, template, samples=20)
    scores = arrayFromTableColumn(shown.nodes["summary"], "value")
    assert scores == approx([expected.specificity, expected.generalisation], rel=1e-3)
    registrations = {"none": [None] * len(volumes), "true": parents}
    ranking = quality_of_nodes(scene, volumes, template_node, transforms=registrations, samples=20).nodes["ranking"]
    assert ranking.GetCellText(0, 1) == "true"


def test_selected_segments_are_compared_whatever_their_names(scene):
    node = add_segmentation(GTV=TUMOUR, GTV_Mass=create_cube((4, 4, 5), 4), liver=LIVER)
    by_selection = overlap_of_nodes(scene, [node, node], segments=["GTV", "GTV_Mass"])
    by_mapping = overlap_of_nodes(scene, [node], label_mapping={"GTV": "GTV_Mass"})
    for shown in (by_selection, by_mapping):
        assert shown.result.dice == approx(0.75)
        assert arrayFromTableColumn(shown.nodes["labels"], "centroid_distance_mm") == approx([GRID.spacing[2]])
    with pytest.raises(regsure.InputError, match="`segments` has 1 entries for 2"):
        overlap_of_nodes(scene, [node, node], segments=["GTV"])
    with pytest.raises(regsure.InputError, match="is not a segmentation"):
        overlap_of_nodes(scene, [node, add_label_map(LIVER)], segments=["GTV", "liver"])
