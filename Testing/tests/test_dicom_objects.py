"""DICOM segmentations, structure sets and spatial registrations."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from scipy.spatial import Delaunay

import regsure
from dicom_files import (
    create_instance,
    create_item,
    describe_functional_groups,
    describe_plane,
    save_instance,
    write_segmentation,
    write_slices,
    write_structure_set,
)
from image_cases import AXIAL, OBLIQUE, build_affine, build_image, compute_positions
from regsure import InputError, read_image
from regsure.files.dicom.structure_set import fill_polygons
from regsure.files.label_files import read_label_file
from regsure.files.segments import set_segment_metadata
from regsure.images.grid import Grid

SHAPE = (9, 13, 15)  # Frames of 195 bits do not end at a byte boundary.
BOXES = {"liver": np.s_[1:4, 2:9, 3:10], "lesion": np.s_[2:4, 4:7, 5:8], "spleen": np.s_[6:8, 8:12, 9:14]}
MASKS = np.zeros((len(BOXES), *SHAPE), bool)
for mask, box in zip(MASKS, BOXES.values(), strict=True):
    mask[box] = True


def build_expected_segmentation(affine):
    image = build_image(np.moveaxis(MASKS, 0, -1).astype(np.uint8), affine)
    return set_segment_metadata(image, [(name, layer, 1) for layer, name in enumerate(BOXES)])


def trace_box(box, affine):
    """Return a rectangle for each slice of ``box``, 0.3 voxel outside the outermost voxel centres."""
    slices, rows, columns = box
    left, right, top, bottom = columns.start - 0.3, columns.stop - 0.7, rows.start - 0.3, rows.stop - 0.7
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return [np.array([affine[:3] @ [i, j, k, 1] for i, j in corners]) for k in range(slices.start, slices.stop)]


def write_boxes(path, affine):
    return write_structure_set(path, {name: trace_box(box, affine) for name, box in BOXES.items()})


def sample_on_grid(image, affine):
    """Return ``image`` at the voxel centres of ``SHAPE`` and ``affine``, with 0 outside it."""
    reference = build_image(MASKS[0].astype(np.uint8), affine)
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, interpolator=sitk.sitkNearestNeighbor))


def compute_dice_by_name(*label_maps, **options):
    return {row.name: round(row.dice, 4) for row in regsure.overlap(label_maps, **options).labels}


@pytest.mark.parametrize("scale", [True, np.uint8(255)], ids=["binary", "fractional with two values"])
def test_overlapping_segments_of_a_seg_keep_their_names(scale, tmp_path):
    path = write_segmentation(tmp_path / "seg.dcm", MASKS * scale, OBLIQUE, BOXES)
    assert compute_dice_by_name(build_expected_segmentation(OBLIQUE), path) == dict.fromkeys(BOXES, 1)
    assert read_label_file(path, "seg").segments == [("liver", 0, 1), ("lesion", 1, 2), ("spleen", 0, 3)]


@pytest.mark.parametrize("states_spacing", [True, False])
def test_omitted_slices_of_a_seg_are_empty(states_spacing, tmp_path):
    masks = np.zeros((1, *SHAPE), bool)
    masks[0, [1, 5], 3:8, 2:9] = True
    path = write_segmentation(tmp_path / "seg.dcm", masks, OBLIQUE, ["nodes"], states_spacing)
    np.testing.assert_array_equal(sample_on_grid(read_image(path), OBLIQUE), masks[0])


def test_contiguous_slices_of_a_seg_override_a_wrong_stated_spacing(tmp_path):
    dataset = pydicom.dcmread(write_segmentation(tmp_path / "seg.dcm", MASKS[:1], AXIAL, ["liver"]))
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 1
    assert read_image(save_instance(dataset, tmp_path / "seg.dcm")).GetSpacing() == (1.5, 2, 3)


def test_a_fractional_seg_gives_named_probabilities(tmp_path):
    stored = (MASKS * np.array([50, 25, 100])[:, None, None, None]).astype(np.uint8)
    path = write_segmentation(tmp_path / "seg.dcm", stored, AXIAL, BOXES, MaximumFractionalValue=100)
    assert [channel.max() for channel in read_label_file(path, "seg").channels] == [0.5, 0.25, 1]
    expected = {"liver": round(2 / 3, 4), "lesion": 0.4, "spleen": 1}
    assert compute_dice_by_name(build_expected_segmentation(AXIAL), path) == expected


def test_a_label_map_seg_keeps_its_values_and_drops_the_background(tmp_path):
    labels = (7 * MASKS[0] + 300 * MASKS[2]).astype(np.uint16)
    names = {0: "Background", 7: "liver", 300: "spleen"}
    dataset = create_instance(
        "1.2.840.10008.5.1.4.1.1.66.7",
        labels,
        Modality="SEG",
        SegmentationType="LABELMAP",
        SegmentSequence=[create_item(SegmentNumber=number, SegmentLabel=name) for number, name in names.items()],
        **describe_functional_groups(OBLIQUE, range(len(labels)), [{}] * len(labels)),
    )
    path = save_instance(dataset, tmp_path / "seg.dcm")
    assert read_label_file(path, "seg").segments == [("liver", 0, 7), ("spleen", 0, 300)]
    np.testing.assert_array_equal(sample_on_grid(read_image(path), OBLIQUE), labels)


def test_segments_with_one_name_are_numbered(tmp_path):
    path = write_segmentation(tmp_path / "seg.dcm", MASKS, AXIAL, ["lesion", "lesion", "spleen"])
    assert [segment.name for segment in read_label_file(path, "seg").segments] == ["lesion 1", "lesion 2", "spleen"]


@pytest.mark.parametrize("file_name", ["seg.dcm", "rtstruct.dcm", "labels.seg.nrrd"])
def test_a_mask_is_the_union_of_the_segments_or_the_selected_one(file_name, tmp_path):
    write_segmentation(tmp_path / "seg.dcm", MASKS, OBLIQUE, BOXES)
    write_boxes(tmp_path / "rtstruct.dcm", OBLIQUE)
    sitk.WriteImage(build_expected_segmentation(OBLIQUE), tmp_path / "labels.seg.nrrd")
    path = tmp_path / file_name
    np.testing.assert_array_equal(sample_on_grid(read_image(path), OBLIQUE) > 0, MASKS.any(axis=0))
    np.testing.assert_array_equal(sample_on_grid(read_image(f"{path}#segment=Lesion"), OBLIQUE) > 0, MASKS[1])
    with pytest.raises(InputError, match=r"(?s)0 segments that match #segment=heart.*#segment=spleen"):
        read_image(f"{path}#segment=heart")


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE @ np.diag([1, -1, 1, 1])])
def test_an_rtstruct_is_rasterised_on_the_grid_of_the_other_label_map(affine, tmp_path):
    structure_set = write_boxes(tmp_path / "rtstruct.dcm", affine)
    segmentation = write_segmentation(tmp_path / "seg.dcm", MASKS, affine, BOXES)
    assert compute_dice_by_name(structure_set, segmentation) == dict.fromkeys(BOXES, 1)


def test_a_directory_gives_its_images_to_a_registration_and_its_rtstruct_to_an_overlap(tmp_path):
    write_slices(tmp_path, np.ones(SHAPE, np.int16))
    write_boxes(tmp_path / "rtstruct.dcm", AXIAL)
    assert read_image(tmp_path).GetSize() == SHAPE[::-1]
    dice_by_name = compute_dice_by_name(build_expected_segmentation(AXIAL), tmp_path, reference=tmp_path)
    assert dice_by_name == dict.fromkeys(BOXES, 1)


def test_an_rtstruct_without_a_grid_has_the_volume_of_its_contours(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)

    def trace_circle(radius, depth):
        return np.column_stack([radius * np.cos(angles), radius * np.sin(angles), np.full(90, depth)])

    depths = [0, 2.5, 5, 20, 22.5]  # Two separate parts.
    tube = [trace_circle(radius, depth) for depth in depths for radius in (20, 10)]
    path = write_structure_set(tmp_path / "rtstruct.dcm", {"isocentre": [np.zeros((1, 3))], "tube": tube, "empty": []})
    label_file = read_label_file(path, "rtstruct")
    assert [segment.name for segment in label_file.segments] == ["tube", "empty"]
    volume = np.count_nonzero(next(iter(label_file.channels))) * label_file.grid.spacing.prod()
    assert volume == pytest.approx(np.pi * (20**2 - 10**2) * 2.5 * len(depths), rel=0.005)


def test_contours_fill_the_slices_of_a_finer_grid_between_their_planes(tmp_path):
    path = write_structure_set(tmp_path / "rtstruct.dcm", {"liver": trace_box(BOXES["liver"], AXIAL)})
    fine_grid = Grid.from_image(build_image(np.zeros(SHAPE), build_affine((1.5, 2, 1))))
    (layer,) = read_label_file(path, "rtstruct", fine_grid).channels
    assert np.count_nonzero(layer) == 3 * MASKS[0].sum()


def test_polygon_filling_agrees_with_a_triangulation():
    generator = np.random.default_rng(0)
    for _ in range(10):
        triangles = generator.uniform(1, 28, (3, 3, 2))
        centres = np.moveaxis(np.indices((30, 30)), 0, -1)
        expected = sum(Delaunay(triangle).find_simplex(centres) >= 0 for triangle in triangles) % 2
        np.testing.assert_array_equal(fill_polygons(list(triangles), (30, 30)), expected)


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_a_truncated_label_object_is_refused(modality, tmp_path):
    path = tmp_path / "labels.dcm"
    write_segmentation(path, MASKS, AXIAL, BOXES) if modality == "SEG" else write_boxes(path, AXIAL)
    content = path.read_bytes()
    for length in range(len(content) // 2, len(content), 97):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            read_label_file(path, "labels")


def test_contours_that_are_not_parallel_are_refused(tmp_path):
    contours = {"first": trace_box(BOXES["liver"], AXIAL), "second": trace_box(BOXES["liver"], OBLIQUE)}
    with pytest.raises(InputError, match="not parallel"):
        read_image(write_structure_set(tmp_path / "rtstruct.dcm", contours))


FIRST_MATRIX = build_affine((1, 1, 1), (10, 0, 20), (5, -3, 8))
SECOND_MATRIX = build_affine((1.1, 0.9, 1), (0, 30, 0), (-2, 4, 1))


def create_matrix_items(*matrices):
    return [create_item(FrameOfReferenceTransformationMatrix=matrix) for matrix in matrices]


def write_matrix_registration(path, matrices_by_uid):
    items = [
        create_item(
            FrameOfReferenceUID=frame_uid,
            MatrixRegistrationSequence=[create_item(MatrixSequence=create_matrix_items(*matrices))],
        )
        for frame_uid, matrices in matrices_by_uid.items()
    ]
    attributes = {"Modality": "REG", "FrameOfReferenceUID": "2.25.1", "RegistrationSequence": items}
    return save_instance(create_instance(uid.SpatialRegistrationStorage, **attributes), path)


def test_a_matrix_registration_maps_its_own_frame_of_reference_to_the_other(tmp_path):
    path = write_matrix_registration(tmp_path / "reg", {"2.25.2": [FIRST_MATRIX, SECOND_MATRIX], "2.25.1": [np.eye(4)]})
    moving_point = np.array([12, -7, 30, 1])
    fixed_point = SECOND_MATRIX @ FIRST_MATRIX @ moving_point
    actual = regsure.read_transform(path).TransformPoint(fixed_point[:3])
    np.testing.assert_allclose(actual, moving_point[:3], atol=1e-4)


def test_several_registrations_need_a_selector(tmp_path):
    matrices = {"2.25.1": [np.eye(4)], "2.25.2": [FIRST_MATRIX], "2.25.3": [SECOND_MATRIX]}
    path = write_matrix_registration(tmp_path / "reg.dcm", matrices)
    with pytest.raises(InputError, match=r"(?s)2 registrations.*#registration=2.*#registration=3"):
        regsure.read_transform(path)
    actual = regsure.read_transform(f"{path}#registration=3").TransformPoint(SECOND_MATRIX[:3, 3])
    np.testing.assert_allclose(actual, 0, atol=1e-4)


def write_deformable_registration(path, displacements, pre_matrix):
    plane = describe_plane(OBLIQUE)
    grid_item = create_item(
        ImagePositionPatient=plane["ImagePositionPatient"],
        ImageOrientationPatient=plane["ImageOrientationPatient"],
        GridDimensions=list(displacements.shape[2::-1]),
        GridResolution=[1.5, 2.0, 3.0],
        VectorGridData=displacements.astype("<f4").tobytes(),
    )
    item = create_item(
        PreDeformationMatrixRegistrationSequence=create_matrix_items(pre_matrix),
        PostDeformationMatrixRegistrationSequence=create_matrix_items(SECOND_MATRIX),
        DeformableRegistrationGridSequence=[grid_item],
    )
    dataset = create_instance(
        uid.DeformableSpatialRegistrationStorage, Modality="REG", DeformableRegistrationSequence=[create_item(), item]
    )
    return save_instance(dataset, path)


def test_a_deformable_registration_applies_its_matrices_around_its_displacements(tmp_path):
    displacements = np.random.default_rng(0).normal(0, 2, (4, 5, 6, 3))
    transform = regsure.read_transform(write_deformable_registration(tmp_path / "reg.dcm", displacements, FIRST_MATRIX))
    fixed_point = compute_positions((4, 5, 6), OBLIQUE)[1, 3, 4]
    expected = SECOND_MATRIX @ (FIRST_MATRIX @ [*fixed_point, 1] + [*displacements[1, 3, 4], 0])
    np.testing.assert_allclose(transform.TransformPoint(fixed_point), expected[:3], atol=1e-4)


def test_a_deformable_registration_with_a_reflection_is_refused(tmp_path):
    path = write_deformable_registration(tmp_path / "reg.dcm", np.zeros((4, 5, 6, 3)), np.diag([1.0, 1, -1, 1]))
    with pytest.raises(InputError, match="reflection"):
        regsure.read_transform(path)


def test_an_image_is_not_a_registration(tmp_path):
    with pytest.raises(InputError, match="modality MR that holds no spatial registration"):
        regsure.read_transform(write_slices(tmp_path)[0])
