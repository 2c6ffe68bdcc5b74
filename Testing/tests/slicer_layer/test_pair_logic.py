"""Registration of two volume nodes on a real MRML scene."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from slicer.util import arrayFromTableColumn, arrayFromVolume, getNode

from regsure import InputError
from regsure.images.grid import Grid, apply_affine, build_homogeneous_matrix
from regsure.scene.confidence_logic import register_nodes
from regsure.scene.nodes import add_node, read_volume_node
from regsure.transforms.matrices import build_field_transform, build_linear_transform, map_points
from scans import PROBE_POINTS, TRUE_POSES, simulate_head
from scene_cases import (
    LPS_TO_RAS,
    SLICE_POINTS,
    SLICE_POSE,
    add_points,
    add_roi,
    add_transform,
    add_volume,
    load_volume,
    make_oblique,
    map_in_slicer,
    resample_in_slicer,
    save_and_reopen_scene,
    set_parent,
    simulate_group,
)


def compute_max_error(shown, expected_matrix, points=SLICE_POINTS):
    """Return the largest distance in mm between the transform node and the true transform."""
    errors = map_in_slicer(shown.nodes["transform"], points) - apply_affine(expected_matrix, points)
    return np.linalg.norm(errors, axis=0).max()


def add_slice_pair():
    return add_volume(simulate_head(2), "fixed"), add_volume(simulate_head(2, True), "moving")


def test_linear_outputs_agree_with_the_truth_and_with_slicer(scene, tmp_path):
    left_handed_image = simulate_head(3, True)[:, :, ::-1]
    fixed, moving = load_volume(simulate_head(3), tmp_path, "fixed"), load_volume(left_handed_image, tmp_path, "moving")
    targets = PROBE_POINTS[3][:, :2]
    shown = register_nodes(scene, fixed, moving, targets=add_points(targets), level=0.9, magnification=30)
    result, nodes = shown.result, shown.nodes
    assert result.verdict == nodes["transform"].GetAttribute("RegSure.verdict") == "ok"
    assert nodes["transform"].GetAttribute("RegSure.findings").split() == [finding.code for finding in result.findings]
    assert moving.GetParentTransformNode() is None
    assert compute_max_error(shown, TRUE_POSES[3], PROBE_POINTS[3]) < 0.3

    table = nodes["parameters"].GetTable()
    assert [table.GetValue(row, 0).ToString() for row in (0, 4)] == ["rotation R, degrees", "translation A, mm"]
    estimates, lower, upper = (arrayFromTableColumn(nodes["parameters"], table.GetColumnName(i)) for i in (1, 2, 3))
    np.testing.assert_allclose(estimates[3:], TRUE_POSES[3][:3, 3] * LPS_TO_RAS, atol=0.2)
    assert estimates[0] < 0 < estimates[2]
    assert (lower < estimates).all() and (estimates < upper).all()

    radii = result.error_radius(targets.T, 0.9)
    np.testing.assert_allclose(arrayFromTableColumn(nodes["targets"], "error radius, mm"), radii)
    assert Grid.from_image(read_volume_node(nodes["error map"], "map")).is_close_to(result.fixed_grid)
    legend = slicer.modules.colors.logic().GetColorLegendDisplayNode(nodes["error map"])
    assert legend.GetTitleText().endswith("mm")

    interior = np.s_[6:-6, 8:-8, 8:-8]
    expected = resample_in_slicer(moving, nodes["transform"], fixed)
    np.testing.assert_allclose(arrayFromVolume(nodes["registered"])[interior], expected[interior], atol=1e-3)

    # Each point of an ellipsoid has the same Mahalanobis distance from its target.
    assert nodes["ellipsoids"].GetName() == "moving rigid ellipsoids x30"
    magnified_surface = np.split(slicer.util.arrayFromModelPoints(nodes["ellipsoids"]) * LPS_TO_RAS, 2)[0].T
    target = targets[:, :1]
    offsets = map_points(result.transform, target + (magnified_surface - target) / 30) - map_points(
        result.transform, target
    )
    squared_distances = np.einsum("an,ab,bn->n", offsets, np.linalg.inv(result.point_covariance(target.T)[0]), offsets)
    assert 6.25 < squared_distances.min() < 1.01 * squared_distances.max() < 9  # 6.25 is chi-square's 90% limit.
    assert np.ptp(squared_distances) < 0.01 * squared_distances.mean()


def test_slicer_reproduces_an_elastic_pair_before_and_after_saving_the_scene(scene, tmp_path):
    images = [make_oblique(image) for image in simulate_group()[0]]
    fixed, moving = add_volume(images[0][:, ::-1], "fixed"), load_volume(images[1][:, :, ::-1], tmp_path, "moving")
    nodes = register_nodes(scene, fixed, moving, model="elastic").nodes
    assert set(nodes) >= {"transform", "registered", "Jacobian", "saliency", "uncertainty"}
    for _ in range(2):
        expected = resample_in_slicer(getNode("moving"), getNode("moving elastic transform"), getNode("fixed"))
        actual = arrayFromVolume(getNode("moving elastic registered"))
        # ITK and VTK differ in the outermost half voxel of the source, where the pattern is almost 0.
        is_compared = (expected > 0) & (actual > 0.05) | (actual > 0.5)
        assert actual.max() > 1 and np.abs(expected - actual)[is_compared].max() < 1e-3
        save_and_reopen_scene(tmp_path)


@pytest.mark.parametrize("is_linear", [True, False])
def test_volume_under_a_transform_is_registered_as_displayed(scene, is_linear):
    fixed, moving = add_volume(simulate_head(3), "fixed"), add_volume(simulate_head(3, True), "moving")
    shift, grid = build_homogeneous_matrix(np.eye(3), np.array([8.0, -4, 4])), Grid.from_image(simulate_head(3))
    field = build_field_transform(shift[:3, 3, None, None, None] * np.ones(grid.shape), grid)
    set_parent(add_transform(build_linear_transform(shift) if is_linear else field, grid), moving)
    shown = register_nodes(scene, fixed, moving, transform_only=True)
    assert compute_max_error(shown, np.linalg.inv(shift) @ TRUE_POSES[3], PROBE_POINTS[3]) < 0.3
    assert set(shown.nodes) == {"transform", "parameters"}


def test_second_call_refills_nodes_except_a_transform_in_use(scene):
    fixed, moving = add_slice_pair()
    first = register_nodes(
        scene,
        fixed,
        moving,
        fixed_landmarks=add_points(SLICE_POINTS[:, :3]),
        moving_landmarks=add_points(apply_affine(SLICE_POSE, SLICE_POINTS[:, :3])),
        maps=False,
    )
    assert compute_max_error(first, SLICE_POSE) < 0.15 and "error map" not in first.nodes
    set_parent(first.nodes["transform"], moving)
    second = register_nodes(scene, fixed, moving, into=first.nodes, initial=first.nodes["transform"])
    assert compute_max_error(second, np.eye(4)) < 0.1
    assert second.nodes["parameters"] is first.nodes["parameters"]
    assert second.nodes["transform"] is not first.nodes["transform"]


def test_refilling_never_replaces_an_input_node(scene):
    fixed, moving = add_slice_pair()
    first = register_nodes(scene, fixed, moving)
    second = register_nodes(scene, fixed, first.nodes["registered"], into=first.nodes)
    assert second.nodes["registered"] is not first.nodes["registered"]


def test_roi_excludes_a_region_that_moves_differently(scene):
    fixed_image, moved_image = simulate_head(2), simulate_head(2, True)
    voxels = sitk.GetArrayFromImage(fixed_image)
    voxels[:, :44] = sitk.GetArrayFromImage(moved_image)[:, :44]
    fixed, moving = add_volume(fixed_image, "fixed"), add_volume(Grid.from_image(fixed_image).create_image(voxels))
    roi = add_roi(np.array([-68.0, 0, 0]), (64, 220, 10))
    assert compute_max_error(register_nodes(scene, fixed, moving, fixed_mask=roi), SLICE_POSE) < 1
    assert compute_max_error(register_nodes(scene, fixed, moving), np.eye(4)) < 3


def test_label_map_keeps_its_values_class_and_colours(scene):
    fixed = add_volume(simulate_head(2), "fixed")
    labels = sitk.Cast(simulate_head(2, True) * 40, sitk.sitkUInt8) * 5  # Too noisy to be recognised by its values.
    moving = add_volume(labels, "moving", "LabelMap")
    moving.GetDisplayNode().SetAndObserveColorNodeID("vtkMRMLColorTableNodeRainbow")
    registered = register_nodes(scene, fixed, moving).nodes["registered"]
    assert registered.GetClassName() == "vtkMRMLLabelMapVolumeNode"
    assert registered.GetDisplayNode().GetColorNodeID() == "vtkMRMLColorTableNodeRainbow"
    assert set(np.unique(arrayFromVolume(registered))) <= set(np.unique(arrayFromVolume(moving)))
    with pytest.raises(InputError, match="would create new values"):
        register_nodes(scene, fixed, moving, interpolation="linear")


def test_ct_is_air_outside_the_moving_volume(scene):
    fixed, moving = (sitk.Cast(simulate_head(2, is_moved) * 1500 - 1000, sitk.sitkInt16) for is_moved in (False, True))
    registered = register_nodes(scene, add_volume(fixed), add_volume(moving[:90])).nodes["registered"]
    assert (arrayFromVolume(registered)[0, :, -4:] == -1000).all()


def test_colour_volume_stays_colour(scene):
    grey = sitk.GetArrayFromImage(simulate_head(2, True)).clip(0, 1)
    colours = (grey[..., None] * [250, 120, 0]).astype(np.uint8)
    moving = add_volume(Grid.from_image(simulate_head(2)).create_image(colours), "moving", "Vector")
    shown = register_nodes(scene, add_volume(simulate_head(2), "fixed"), moving)
    assert compute_max_error(shown, SLICE_POSE) < 0.15
    assert shown.nodes["registered"].GetClassName() == "vtkMRMLVectorVolumeNode"
    channel_means = arrayFromVolume(shown.nodes["registered"]).mean(axis=(0, 1, 2))
    assert channel_means == pytest.approx(colours.mean(axis=(0, 1)), rel=0.1)


@pytest.mark.parametrize("reused_file", ["registered.nii.gz", "transform.tfm"])
def test_saving_never_deletes_the_file_of_an_input_node(scene, tmp_path, reused_file):
    fixed, moving = add_slice_pair()
    shown = register_nodes(scene, fixed, moving)
    directory = shown.save(tmp_path / "result")
    assert shown.save(directory, overwrite=True) == directory
    path = directory / reused_file
    if reused_file == "transform.tfm":
        set_parent(slicer.modules.transforms.logic().AddTransform(str(path), scene), moving)
    else:
        moving = slicer.modules.volumes.logic().AddArchetypeVolume(str(path), "registered", 0)
    content = path.read_bytes()
    with pytest.raises(InputError, match="input"):
        register_nodes(scene, fixed, moving, transform_only=True).save(directory, overwrite=True)
    assert path.read_bytes() == content


def test_unusable_arguments_are_named_and_add_no_node(scene):
    fixed, moving = add_slice_pair()
    empty = add_node(scene, "vtkMRMLScalarVolumeNode", "empty")
    node_count = scene.GetNumberOfNodes()
    for arguments, message in (
        ({"moving": empty}, r"moving volume \(empty\) has no voxels"),
        ({"moving": None}, "not a volume"),
        ({"moving": fixed}, "same node"),
        ({"model": "bspline"}, "bspline"),
        ({"smoothness": 2.0}, "`smoothness` does not apply to 'rigid'"),
        ({"fixed_segment": "liver"}, "`fixed_mask` is not a segmentation"),
        ({"targets": fixed}, r"targets \(fixed, a vtkMRMLScalarVolumeNode\)"),
        ({"magnification": -1}, "`magnification` is -1"),
    ):
        with pytest.raises(InputError, match=message):
            register_nodes(scene, fixed, **{"moving": moving} | arguments)
    assert scene.GetNumberOfNodes() == node_count


def test_non_linear_initial_transform_carries_a_displacement_that_the_images_cannot_show(scene):
    fixed, moving = add_volume(simulate_head(2), "fixed"), add_volume(simulate_head(2, seed=1), "moving")
    grid, corner = Grid.from_image(sitk.JoinSeries([simulate_head(2)])), np.array([[-100.0], [-100], [0]])
    displacements = np.zeros((3, grid.size))
    displacements[0] = 4 * np.exp(-((grid.compute_voxel_centres() - corner) ** 2).sum(axis=0) / 200)
    initial = add_transform(build_field_transform(displacements.reshape(3, *grid.shape), grid), grid)
    shown = register_nodes(scene, fixed, moving, model="elastic", initial=initial, maps=False)
    assert compute_max_error(shown, np.eye(4)) < 0.5
    assert (map_in_slicer(shown.nodes["transform"], corner) - corner)[0, 0] > 2
    with pytest.raises(InputError, match="is not linear"):
        register_nodes(scene, fixed, moving, initial=initial)


def test_log_records_of_other_threads_reach_slicers_handler_on_the_main_thread(scene, caplog, monkeypatch):
    emitting_threads = []
    monkeypatch.setattr(caplog.handler, "emit", lambda _: emitting_threads.append(threading.current_thread()))

    def log_from_another_thread(*_):
        with ThreadPoolExecutor() as executor:
            executor.submit(logging.getLogger("regsure.linear").warning, "A decision")

    register_nodes(scene, *add_slice_pair(), transform_only=True, progress=log_from_another_thread)
    assert set(emitting_threads) == {threading.main_thread()}
