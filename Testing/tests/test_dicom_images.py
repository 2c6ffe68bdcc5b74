"""DICOM image series: geometry, pixel encodings, time order, selection and refusals."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from dicom_files import (
    PATIENT_NAME,
    arrange_tiles,
    create_instance,
    create_item,
    create_siemens_mosaic,
    describe_functional_groups,
    describe_plane,
    save_instance,
    write_slices,
)
from image_cases import (
    AXIAL,
    OBLIQUE,
    VOXELS,
    assert_ramp_at_positions,
    assert_voxels_at_positions,
    build_affine,
    build_image,
    compute_positions,
    evaluate_ramp,
    stack_frames,
)
from regsure import InputError, correct_motion, read_image
from regsure.files.image_files import read_raw_image
from regsure.files.series import read_series

LEFT_HANDED = OBLIQUE @ np.diag([1, 1, -1, 1])
SAGITTAL = np.array([[0, 0, 3, 10], [1.5, 0, 0, 20], [0, -2, 0, -30], [0, 0, 0, 1]])
VOLUMES = VOXELS[:2] + 1000 * np.arange(4, dtype=np.int16)[:, None, None, None]


def write_volumes(directory, volumes=VOLUMES, **attributes):
    """Write each volume with one value from each attribute's list. Instance numbers run against time by default."""
    for index, voxels in reversed(list(enumerate(volumes))):
        values = {keyword: column[index] for keyword, column in attributes.items()}
        write_slices(directory, voxels, **{"first_number": 100 - 10 * index} | values)
    return directory


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE, LEFT_HANDED])
def test_slices_are_sorted_by_position_and_rescaled_individually(affine, tmp_path):
    write_slices(tmp_path / "étude 1" / "nested", VOXELS, affine, RescaleSlope=lambda k: 1 + k / 4, RescaleIntercept=-7)
    expected = VOXELS * (1 + np.arange(6) / 4)[:, None, None] - 7
    assert_voxels_at_positions(read_image(tmp_path / "étude 1"), expected, affine)


def test_geometry_and_values_equal_those_of_the_itk_series_reader(tmp_path):
    write_slices(tmp_path, VOXELS, OBLIQUE, sop_class=uid.CTImageStorage, RescaleSlope=1, RescaleIntercept=-1024)
    actual = read_image(tmp_path)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    assert actual.GetPixelID() == expected.GetPixelID()
    assert actual.IsSameImageGeometryAs(expected, 1e-5, 1e-5)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected))


def test_other_files_and_duplicates_beside_a_series_are_ignored(tmp_path):
    shutil.copy(write_slices(tmp_path)[0], tmp_path / "copy.dcm")
    (tmp_path / "LOCKFILE").touch()
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "._resource-fork.dcm").write_bytes(bytes(200))
    for sop_class in (uid.EncapsulatedPDFStorage, uid.RTPlanStorage, uid.RTDoseStorage, "2.25.99"):
        save_instance(create_instance(sop_class), tmp_path / f"{sop_class}.dcm")
    assert_voxels_at_positions(read_image(tmp_path), VOXELS, AXIAL)


def test_gantry_tilt_is_resampled_to_an_orthogonal_grid(tmp_path):
    affine = AXIAL.copy()
    affine[1, 2] = 0.9
    positions = compute_positions(VOXELS.shape, affine)
    write_slices(tmp_path, np.rint(10 * evaluate_ramp(positions)).astype(np.int16), affine, RescaleSlope=0.1)
    image = read_image(tmp_path)
    assert image.GetDirection() == pytest.approx(np.eye(3).ravel())
    assert_ramp_at_positions(image, positions[:, 2:-2], tolerance=0.06)


def test_two_slice_spacings_are_resampled_to_the_finer(tmp_path, caplog):
    affines = [build_affine((2, 2, 2), origin=(0, 0, 0)), build_affine((2, 2, 5), origin=(0, 0, 9.5))]
    positions = [compute_positions((4, 10, 12), affine) for affine in affines]
    for first_number, affine, points in zip((1, 5), affines, positions, strict=True):
        write_slices(
            tmp_path, np.rint(10 * evaluate_ramp(points)).astype(np.int16), affine, first_number, RescaleSlope=0.1
        )
    image = read_image(tmp_path)
    assert image.GetSpacing()[2] <= 2
    assert_ramp_at_positions(image, np.concatenate(positions), tolerance=0.06)
    assert "uneven slice spacing" in caplog.text


def test_uneven_spacing_adds_no_values_to_a_label_map(tmp_path):
    for first_number, spacing, label_value in ((1, 2, 10), (4, 5, 40)):
        voxels = np.pad(np.full((3, 6, 6), label_value, np.int16), ((0, 0), (2, 2), (2, 2)))
        write_slices(tmp_path, voxels, build_affine((2, 2, spacing), origin=(0, 0, 2.5 * first_number)), first_number)
    assert np.unique(sitk.GetArrayFromImage(read_image(tmp_path))).tolist() == [0, 10, 40]


@pytest.mark.parametrize(
    ("missing_indices", "attributes"),
    [([2], {}), ([2], {"InstanceNumber": None}), ([2], {"SliceThickness": 6}), ([2, 4], {})],
)
def test_missing_slices_are_refused(missing_indices, attributes, tmp_path):
    paths = write_slices(tmp_path, **attributes)
    for index in missing_indices:
        paths[index].unlink()
    with pytest.raises(InputError, match="from 3 to 6 mm apart"):
        read_image(tmp_path)


def test_an_incomplete_time_point_is_refused(tmp_path):
    write_slices(tmp_path)
    write_slices(tmp_path, VOXELS[:4], first_number=7)
    with pytest.raises(InputError, match="from 1 to 2 DICOM images at each slice position"):
        read_series(tmp_path)


def test_slices_that_are_not_on_one_line_are_refused(tmp_path):
    write_slices(tmp_path, ImagePositionPatient=lambda index: [8 * (index == 3), 0, 3 * index])
    with pytest.raises(InputError, match="8 mm off one line"):
        read_image(tmp_path)


def test_a_file_that_is_truncated_at_any_length_is_refused(tmp_path):
    path = write_slices(tmp_path, VOXELS[:2])[-1]
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"{path.name}.* truncated"):
            read_image(tmp_path)


def test_a_directory_without_images_is_refused_with_its_contents(tmp_path):
    save_instance(create_instance(uid.RTPlanStorage), tmp_path / "plan.dcm")
    with pytest.raises(InputError, match="no DICOM images, only RT Plan Storage"):
        read_image(tmp_path)


def test_several_series_are_listed_and_a_selector_picks_one(tmp_path):
    write_slices(tmp_path, SeriesDescription="Static")
    write_slices(tmp_path, VOXELS + 1, SeriesDescription="Dynamic", SeriesNumber=12, SeriesInstanceUID="2.25.12")
    with pytest.raises(
        InputError, match=r"(?s)2 series.*#series=1 .*'Static', 6 file.*#series=12 .*'Dynamic'"
    ) as error:
        read_image(tmp_path)
    assert PATIENT_NAME[:8] not in str(error.value)
    for selector in (12, "dynamic", "2.25.12"):
        assert_voxels_at_positions(read_image(f"{tmp_path}#series={selector}"), VOXELS + 1, AXIAL)
    assert_voxels_at_positions(read_image(tmp_path, series=1), VOXELS, AXIAL)
    with pytest.raises(InputError, match=r"(?s)0 series that match #series=3.*#series=12"):
        read_image(tmp_path, series=3)


def test_a_damaged_file_of_another_series_does_not_matter(tmp_path):
    write_slices(tmp_path)
    path = write_slices(tmp_path, SeriesNumber=2, SeriesInstanceUID="2.25.2")[0]
    path.write_bytes(path.read_bytes()[:-20])
    assert_voxels_at_positions(read_image(tmp_path, series=1), VOXELS, AXIAL)


@pytest.mark.parametrize(
    ("attributes", "selector"),
    [
        ({"EchoTime": 15}, "echo=2"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}, "type=phase"),
        ({"affine": build_affine(degrees=(90, 0, 0))}, "stack=coronal"),
    ],
)
def test_a_mixed_series_needs_a_selector(attributes, selector, tmp_path):
    write_slices(tmp_path, EchoTime=5)
    write_slices(tmp_path, VOXELS + 1, **{"first_number": 7, "EchoTime": 5} | attributes)
    with pytest.raises(InputError, match=f"#{selector.split('=')[0]}="):
        read_image(tmp_path)
    assert_voxels_at_positions(read_image(f"{tmp_path}#{selector}"), VOXELS + 1, attributes.get("affine", AXIAL))


def test_echoes_are_frames_only_without_repeats_in_time(tmp_path):
    single = write_volumes(tmp_path / "single", EchoTime=[5, 10, 15, 20])
    np.testing.assert_array_equal(stack_frames(read_series(single)), VOLUMES)
    times = ["100000", "100000", "100002", "100002"]
    repeated = write_volumes(tmp_path / "repeated", EchoTime=[5, 10, 5, 10], AcquisitionTime=times)
    with pytest.raises(InputError, match="2 DICOM echoes"):
        read_series(repeated)
    np.testing.assert_array_equal(stack_frames(read_series(f"{repeated}#echo=2")), VOLUMES[1::2])


CLOCK_TIMES = ["100000", "100000.9", "100001.8", "100002.7"]
MIDNIGHT_TIMES = ["235958.5", "235959.5", "000001", "000010"]
TIME_ORDERS = {
    "gated perfusion": ({"AcquisitionTime": CLOCK_TIMES, "TriggerTime": [302.5, 297.5, 305, 300]}, [0, 0.9, 1.8, 2.7]),
    "perfusion without times": ({"first_number": [1, 11, 21, 31], "TriggerTime": [302.5, 297.5, 305, 300]}, None),
    "cine": ({"AcquisitionTime": CLOCK_TIMES[::-1], "TriggerTime": [0, 200, 400, 600]}, [0, 0.2, 0.4, 0.6]),
    "uneven trigger times": ({"TriggerTime": [0, 5000, 20000, 90000]}, [0, 5, 20, 90]),
    "PET": ({"FrameReferenceTime": [5000, 15000, 45000, 90000]}, [5, 15, 45, 90]),
    "temporal index": ({"TemporalPositionIdentifier": [1, 2, 3, 4]}, None),
    "midnight": (
        {"AcquisitionTime": MIDNIGHT_TIMES, "AcquisitionDate": ["20240228"] * 2 + ["20240229"] * 2},
        [0, 1, 2.5, 11.5],
    ),
    "midnight without dates": ({"AcquisitionTime": MIDNIGHT_TIMES}, [0, 1, 2.5, 11.5]),
}


@pytest.mark.parametrize("case", TIME_ORDERS)
def test_volumes_are_in_time_order(case, tmp_path):
    attributes, expected_times = TIME_ORDERS[case]
    series = read_series(write_volumes(tmp_path, **attributes))
    np.testing.assert_array_equal(stack_frames(series), VOLUMES)
    assert series.times is None if expected_times is None else series.times == pytest.approx(expected_times)


def test_a_time_series_is_a_4d_image_and_a_selector_picks_a_frame(tmp_path):
    write_volumes(tmp_path, AcquisitionTime=CLOCK_TIMES)
    image = read_raw_image(tmp_path, "image")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), VOLUMES)
    assert image.GetSpacing()[3] == pytest.approx(0.9)
    with pytest.raises(InputError, match="series of 4 frames"):
        read_image(tmp_path)
    assert_voxels_at_positions(read_image(f"{tmp_path}#frame=2"), VOLUMES[2], AXIAL)


def write_enhanced(path, volumes):
    """Write the frames in random order, each with its own slope."""
    frames = np.random.default_rng(1).permutation(list(np.ndindex(volumes.shape[:2]))).tolist()
    frame_groups = [
        {
            "FrameContentSequence": {"FrameAcquisitionDateTime": f"202401021000{2 * time:02}.0+0100"},
            "PixelValueTransformationSequence": {"RescaleSlope": 1 + index, "RescaleIntercept": time},
        }
        for time, index in frames
    ]
    groups = describe_functional_groups(OBLIQUE, [index for _, index in frames], frame_groups)
    pixels = np.array([volumes[time, index] for time, index in frames])
    return save_instance(create_instance(uid.EnhancedMRImageStorage, pixels, **groups), path)


def test_enhanced_frames_are_sorted_into_volumes_and_rescaled(tmp_path):
    series = read_series(write_enhanced(tmp_path / "image.dcm", VOLUMES))
    assert series.times == pytest.approx([0, 2, 4, 6])
    for time, voxels in enumerate(VOLUMES):
        assert_voxels_at_positions(series.read_frame(time), voxels * [[[1]], [[2]]] + time, OBLIQUE)


def test_enhanced_volumes_without_times_follow_their_dimension_index(tmp_path):
    stored_order = [2, 0, 3, 1]
    frame_groups = [{"FrameContentSequence": {"DimensionIndexValues": [1, index + 1]}} for index in stored_order]
    groups = describe_functional_groups(AXIAL, [0] * 4, frame_groups)
    dataset = create_instance(uid.EnhancedMRImageStorage, VOLUMES[stored_order, 0], **groups)
    series = read_series(save_instance(dataset, tmp_path / "diffusion.dcm"))
    np.testing.assert_array_equal(stack_frames(series), VOLUMES[:, :1])


def test_the_slices_of_a_volume_are_never_frames(tmp_path):
    with pytest.raises(InputError, match="one volume and not a time series"):
        read_series(write_slices(tmp_path / "slices"))
    for source in (tmp_path / "slices", write_enhanced(tmp_path / "image.dcm", VOXELS[None])):
        assert read_series(source).frame_count == 1
        with pytest.raises(InputError, match="one image and not a time series"):
            correct_motion(source)


@pytest.mark.parametrize(
    ("affine", "has_csa_header"), [(OBLIQUE, True), (LEFT_HANDED, True), (AXIAL, False), (SAGITTAL, False)]
)
def test_a_siemens_mosaic_is_unpacked(affine, has_csa_header, tmp_path):
    path = save_instance(create_siemens_mosaic(VOXELS, affine, has_csa_header), tmp_path / "mosaic.ima")
    assert_voxels_at_positions(read_image(path), VOXELS, affine)


def test_a_mosaic_without_its_private_attributes_is_refused(tmp_path):
    dataset = create_siemens_mosaic(VOXELS, AXIAL)
    dataset.remove_private_tags()
    with pytest.raises(InputError, match="Siemens mosaic without"):
        read_image(save_instance(dataset, tmp_path / "mosaic.dcm"))


def test_a_uih_grid_is_unpacked(tmp_path):
    dataset = create_instance(pixels=arrange_tiles(VOXELS[:5], 2, 3), Manufacturer="UIH", **describe_plane(LEFT_HANDED))
    items = [create_item(**describe_plane(LEFT_HANDED, index)) for index in range(5)]
    dataset.private_block(0x0065, "Image Private Header", create=True).add_new(0x51, "SQ", items)
    assert_voxels_at_positions(read_image(save_instance(dataset, tmp_path / "grid.dcm")), VOXELS[:5], LEFT_HANDED)


@pytest.mark.parametrize("offsets", [3.0 * np.arange(6), 3.0 * np.arange(6) - 30, -3.0 * np.arange(6)])
def test_a_dose_grid_is_in_gray_at_its_offsets(offsets, tmp_path):
    stored = VOXELS.astype(np.uint32) * 4_000_000
    dataset = create_instance(
        uid.RTDoseStorage, stored, DoseGridScaling=1e-8, GridFrameOffsetVector=offsets, **describe_plane(AXIAL)
    )
    affine = build_affine((1.5, 2, offsets[1] - offsets[0]))
    assert_voxels_at_positions(read_image(save_instance(dataset, tmp_path / "dose.dcm")), stored * 1e-8, affine)


def test_a_dose_grid_with_uneven_offsets_is_interpolated(tmp_path):
    offsets = np.array([0, 2, 4, 10, 12, 14])
    positions = compute_positions((15, 10, 12), build_affine((1.5, 2, 1)))[offsets]
    stored = np.rint(1000 * evaluate_ramp(positions)).astype(np.uint32)
    attributes = {"DoseGridScaling": 1e-3, "GridFrameOffsetVector": offsets, **describe_plane(AXIAL)}
    path = save_instance(create_instance(uid.RTDoseStorage, stored, **attributes), tmp_path / "dose.dcm")
    assert_ramp_at_positions(read_image(path), positions)


def test_a_spect_volume_has_the_geometry_of_its_detector(tmp_path):
    plane = describe_plane(OBLIQUE)
    dataset = create_instance(
        uid.NuclearMedicineImageStorage,
        VOXELS,
        PixelSpacing=plane.pop("PixelSpacing"),
        SpacingBetweenSlices=-3,
        SliceVector=list(range(1, 7)),
        DetectorInformationSequence=[create_item(**plane)],
    )
    assert_voxels_at_positions(read_image(save_instance(dataset, tmp_path / "spect.dcm")), VOXELS, LEFT_HANDED)


def test_an_ultrasound_loop_has_the_calibration_of_its_tissue_region(tmp_path):
    keywords = (
        "RegionSpatialFormat",
        "PhysicalUnitsXDirection",
        "PhysicalUnitsYDirection",
        "PhysicalDeltaX",
        "PhysicalDeltaY",
    )
    spectral_region, tissue_region = (3, 4, 7, 0.004, -0.5), (1, 3, 3, 0.03, 0.02)
    regions = [create_item(**dict(zip(keywords, values, strict=True))) for values in (spectral_region, tissue_region)]
    dataset = create_instance(
        uid.UltrasoundMultiFrameImageStorage, VOXELS, SequenceOfUltrasoundRegions=regions, FrameTime=40
    )
    series = read_series(save_instance(dataset, tmp_path / "loop.dcm"))
    np.testing.assert_array_equal(stack_frames(series)[:, 0], VOXELS)
    assert series.times == pytest.approx(0.04 * np.arange(6))
    assert series.read_frame(0).GetSpacing()[:2] == pytest.approx((0.3, 0.2))


@pytest.mark.parametrize("transfer_syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_unused_high_bits_are_ignored(transfer_syntax, tmp_path):
    expected = VOXELS[:1] - 400
    pixels = (expected[0] & 0x0FFF) | 0x5000
    dataset = create_instance(pixels=pixels, BitsStored=12, HighBit=11, **describe_plane(AXIAL))
    path = save_instance(dataset, tmp_path / "slice.dcm", transfer_syntax)
    assert_voxels_at_positions(read_image(path), expected, AXIAL)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_lossless_compression_is_decoded_and_rescaled_once(compressor, tmp_path):
    voxels, path = np.tile(VOXELS[:1].astype(np.uint16), (1, 4, 4)), tmp_path / "slice.dcm"
    sitk.WriteImage(build_image(voxels, AXIAL), path, useCompression=True, compressor=compressor)
    dataset = pydicom.dcmread(path)
    assert dataset.file_meta.TransferSyntaxUID.is_compressed
    dataset.update(create_item(RescaleSlope=2, RescaleIntercept=-5, **describe_plane(OBLIQUE)))
    dataset.save_as(path)
    assert_voxels_at_positions(read_image(path), 2.0 * voxels - 5, OBLIQUE)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


def test_planar_rgb_keeps_its_colours(tmp_path):
    planes = (VOXELS[:3] // 4).astype(np.uint8)
    colour = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 1, "NumberOfFrames": 1}
    path = save_instance(create_instance(pixels=planes, **colour), tmp_path / "picture.dcm")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_raw_image(path, "image"))[0], np.moveaxis(planes, 0, -1))


def test_a_file_without_a_preamble_is_read(tmp_path):
    dataset = create_instance(pixels=VOXELS[0], **describe_plane(AXIAL))
    content = save_instance(dataset, tmp_path / "slice", uid.ImplicitVRLittleEndian).read_bytes()
    meta_length = int.from_bytes(content[140:144], "little")
    (tmp_path / "slice").write_bytes(content[144 + meta_length :])
    assert_voxels_at_positions(read_image(tmp_path), VOXELS[:1], AXIAL)
