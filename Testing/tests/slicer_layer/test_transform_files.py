"""Import and export of transform nodes, from the console and the panel."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import regsure
from panel_actions import get_status, select_item
from regsure.images.grid import Grid
from regsure.scene.transform_logic import export_transform, import_transform
from regsure.transforms.matrices import build_field_transform, map_points
from scene_cases import add_transform, add_volume, create_cube, map_in_slicer, set_parent

ROTATION = sitk.Euler3DTransform((30, -200, 12), 0.2, 0.1, -0.4, (1, 2, 3))
GRID = Grid.from_image(create_cube(0))
POINTS = GRID.compute_voxel_centres()[:, ::97]
FIELD = build_field_transform(np.sin(GRID.compute_voxel_centres() / 5).reshape(3, *GRID.shape), GRID)


@pytest.fixture
def nifti_pair(scene, tmp_path):
    """The paths and nodes of two volumes. The moving one is left-handed, so Slicer reverses its slices."""
    paths = {"fixed": tmp_path / "fixed.nii.gz", "moving": tmp_path / "moving.nii.gz"}
    sitk.WriteImage(create_cube(0), paths["fixed"])
    sitk.WriteImage(create_cube(0)[:, :, ::-1], paths["moving"])
    logic = slicer.modules.volumes.logic()
    return paths, {name: logic.AddArchetypeVolume(str(path), name, 0) for name, path in paths.items()}


@pytest.mark.parametrize(
    ("transform", "file_format", "file_name"),
    [
        (ROTATION, "itk", "a.tfm"),
        (ROTATION, "fsl", "a.mat"),
        (FIELD, "fsl", "a.nii.gz"),
        (FIELD, "displacement-field", "a.nii.gz"),
        (FIELD, "elastix", "a.txt"),
    ],
)
def test_files_mean_the_same_as_the_librarys(scene, tmp_path, nifti_pair, transform, file_format, file_name):
    (paths, nodes), expected = nifti_pair, map_points(transform, POINTS)
    set_parent(transform_node := add_transform(transform, GRID), nodes["moving"])
    exported = export_transform(scene, transform_node, tmp_path / file_name, format=file_format, **nodes)
    restored = regsure.read_transform(exported, format=file_format, **paths)
    np.testing.assert_allclose(map_points(restored, POINTS), expected, atol=2e-3)
    written = regsure.write_transform(transform, tmp_path / f"library-{file_name}", format=file_format, **paths)
    imported = import_transform(scene, written, format=file_format, **nodes)
    np.testing.assert_allclose(map_in_slicer(imported, POINTS), expected, atol=2e-3)


def test_2d_matrix_is_imported_into_the_axial_plane(scene, tmp_path):
    sitk.WriteTransform(sitk.Euler2DTransform((0, 0), np.pi / 2, (1, 2)), tmp_path / "planar.tfm")
    node = import_transform(scene, tmp_path / "planar.tfm")
    np.testing.assert_allclose(map_in_slicer(node, np.array([[3.0], [0], [7]]))[:, 0], [1, 5, 7], atol=1e-9)


def test_ambiguous_or_destructive_requests_are_refused(scene, tmp_path, nifti_pair):
    (paths, nodes), rotation = nifti_pair, add_transform(ROTATION)
    np.savetxt(tmp_path / "bare.mat", np.eye(4))
    with pytest.raises(regsure.InputError, match="greedy"):
        import_transform(scene, tmp_path / "bare.mat", **nodes)
    with pytest.raises(regsure.InputError, match="moving volume is not an unmodified NIfTI"):
        export_transform(
            scene, rotation, tmp_path / "a.mat", format="fsl", **nodes | {"moving": add_volume(create_cube(0))}
        )
    with pytest.raises(regsure.InputError, match="Select a fixed volume"):
        export_transform(scene, add_transform(FIELD, GRID), tmp_path / "a.h5")
    with pytest.raises(regsure.InputError, match="input"):
        export_transform(scene, rotation, paths["fixed"], overwrite=True, **nodes)


def test_panel_imports_an_ants_pair_and_exports_it(open_panel, nifti_pair, application, tmp_path):
    panel, (paths, nodes) = open_panel("RegConfidence"), nifti_pair
    assert not panel.ui.importTransformButton.enabled and not panel.ui.exportTransformButton.enabled
    panel.setValues(**nodes)
    panel.ui.importPath.currentPath = str(
        regsure.write_transform(FIELD, tmp_path / "Warp.nii.gz", fixed=paths["fixed"])
    )
    panel.ui.importSecondPath.currentPath = str(regsure.write_transform(ROTATION, tmp_path / "Affine.mat"))
    panel.ui.importTransformButton.click()
    assert get_status(panel) == "Imported as Warp."
    select_item(panel.ui.exportFormat, "Displacement field (ANTs)")
    application.save_dialog_path = str(tmp_path / "combined.nii.gz")
    panel.ui.exportTransformButton.click()
    exported = regsure.read_transform(tmp_path / "combined.nii.gz")
    np.testing.assert_allclose(map_points(exported, POINTS), map_points(ROTATION, map_points(FIELD, POINTS)), atol=2e-3)
