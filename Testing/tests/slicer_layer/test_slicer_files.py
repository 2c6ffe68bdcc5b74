"""Files exchanged with Slicer's own readers and writers."""

import numpy as np
import SimpleITK as sitk
import slicer

import regsure
from regsure.files.series import read_series
from regsure.files.transforms.reading import read_transform
from regsure.images.grid import Grid
from regsure.scene.nodes import set_transform
from regsure.transforms.chain import list_steps
from regsure.transforms.matrices import build_field_transform, map_points
from scene_cases import map_in_slicer, simulate_group


def test_inverted_grid_transform_is_read_in_the_correct_direction(scene, tmp_path):
    grid = Grid((9, 9, 9), np.diag([5.0, 5, 5, 1])[:, [2, 1, 0, 3]])
    field = (0.1 * grid.compute_voxel_centres() * [[1], [0], [-1]]).reshape(3, *grid.shape)
    node = set_transform(scene.AddNewNodeByClass("vtkMRMLGridTransformNode"), build_field_transform(field, grid), grid)
    node.Inverse()
    node.AddDefaultStorageNode()
    node.GetStorageNode().SetFileName(str(tmp_path / "field.nrrd"))
    assert node.GetStorageNode().WriteData(node)
    mapped_point = read_transform(tmp_path / "field.nrrd", "transform").TransformPoint((22, 20, 18))
    np.testing.assert_allclose(mapped_point, (20, 20, 20), atol=0.01)


def test_sequence_saved_by_slicer_keeps_its_frames_and_times(scene, tmp_path):
    frames = np.random.default_rng(0).integers(0, 900, (3, 4, 6, 5)).astype(np.uint16)
    sequence, volume = (scene.AddNewNodeByClass(f"vtkMRML{kind}Node") for kind in ("Sequence", "ScalarVolume"))
    for voxels, index_value in zip(frames, ("0", "1.5", "4"), strict=True):
        slicer.util.updateVolumeFromArray(volume, voxels)
        sequence.SetDataNodeAtValue(volume, index_value)
    storage_node = scene.AddNewNodeByClass("vtkMRMLVolumeSequenceStorageNode")
    storage_node.SetFileName(str(tmp_path / "series.seq.nrrd"))
    assert storage_node.WriteData(sequence)
    series = read_series(tmp_path / "series.seq.nrrd")
    np.testing.assert_array_equal([sitk.GetArrayFromImage(series.read_frame(index)) for index in range(3)], frames)
    np.testing.assert_array_equal(series.times, [0, 1.5, 4])


def test_slicer_maps_points_as_a_saved_elastic_transform_does(scene, tmp_path):
    fixed, moving = simulate_group()[0][:2]
    result = regsure.register_elastic(fixed, moving)
    result.save(tmp_path / "result")
    node = slicer.modules.transforms.logic().AddTransform(str(tmp_path / "result" / "transform.h5"), scene)
    field_grid = Grid.from_image(list_steps(result.transform)[0].transform.GetDisplacementField())
    grid_points = field_grid.compute_voxel_centres()[:, ::7]
    np.testing.assert_allclose(map_in_slicer(node, grid_points), map_points(result.transform, grid_points), atol=1e-3)
    # Between the grid points, Slicer interpolates a loaded field cubically and ITK linearly. Voxels are 1 mm.
    points = Grid.from_image(fixed).compute_voxel_centres()[:, sitk.GetArrayFromImage(fixed).ravel() > 0.5][:, ::20]
    assert np.linalg.norm(map_in_slicer(node, points) - map_points(result.transform, points), axis=0).mean() < 0.25
