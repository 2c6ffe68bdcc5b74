"""Image files other than DICOM, and images in memory. The files are written by SimpleITK, nibabel and tifffile."""

import os
import sys
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

import regsure
from image_cases import (
    AXIAL,
    OBLIQUE,
    RAS_TO_LPS,
    VOXELS,
    assert_ramp_at_positions,
    assert_voxels_at_positions,
    build_affine,
    build_image,
    compute_positions,
    evaluate_ramp,
)
from regsure import InputError, read_image
from regsure.cli import main
from regsure.core.parallel import map_in_threads
from regsure.files.image_files import read_raw_image
from regsure.files.label_files import read_label_file
from scans import simulate_head

ITK_SUFFIXES = [".nii", ".nii.gz", ".hdr", ".img.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".h5"]
FORMATS = [*ITK_SUFFIXES, ".mnc", ".mgz", ".2.nii"]  # The last is NIfTI-2.
PIXEL_TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]
SUPPORTED_PIXEL_TYPES = {".mgz": ["u1", "i2", "i4", "f4"], ".mnc": ["u1", "u2", "i2", "f4", "f8"]}


@pytest.fixture(autouse=True)
def silence_itk_warnings():
    """ITK's MetaImage writer warns about each metadata value that it cannot store."""
    sitk.ProcessObject.GlobalWarningDisplayOff()
    yield
    sitk.ProcessObject.GlobalWarningDisplayOn()


def get_affine(image):
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()])
    return affine


def write_image(image, path, use_compression):
    """Write ``image``, with its metadata where the format has room for it."""
    voxels, to_ras = sitk.GetArrayFromImage(image), RAS_TO_LPS @ get_affine(image)
    if path.name.endswith(".mgz"):
        nibabel.MGHImage(voxels.T, to_ras).to_filename(path)
    elif path.name.endswith(".2.nii"):
        nibabel.Nifti2Image(voxels.T, to_ras, dtype=voxels.dtype).to_filename(path)
    elif path.name.endswith(".mnc"):
        sitk.WriteImage(build_image(voxels, to_ras), path)  # SimpleITK writes its coordinates unconverted.
    else:
        sitk.WriteImage(image, path, use_compression)
    return path


def draw_affine(generator):
    """Draw axes in any order and of either sign, oblique half of the time."""
    permutation = np.eye(4)[:, [*generator.permutation(3), 3]] * [*generator.choice([-1, 1], 3), 1]
    degrees = generator.uniform(-30, 30, 3) * generator.integers(2)
    return build_affine(generator.uniform(0.5, 4, 3), degrees, generator.uniform(-200, 200, 3)) @ permutation


@pytest.mark.parametrize("first_format", FORMATS)
def test_conversion_between_any_two_formats_keeps_voxels_and_geometry(first_format, tmp_path):
    generator = np.random.default_rng(FORMATS.index(first_format))
    cases = []
    for second_format in FORMATS:
        first_types, second_types = (
            SUPPORTED_PIXEL_TYPES.get(name, PIXEL_TYPES) for name in (first_format, second_format)
        )
        # The pixel types rotate, so that each format meets all of its types as the source and as the destination.
        pixel_types = np.roll(
            [name for name in first_types if name in second_types],
            FORMATS.index(first_format) + FORMATS.index(second_format),
        )
        cases += [(second_format, str(pixel_type)) for pixel_type in pixel_types[:3]]
    for case_index, (second_format, pixel_type) in enumerate(cases):
        minimum = 0 if pixel_type[0] == "u" else -100
        voxels, affine = generator.uniform(minimum, 100, (3, 4, 5)).astype(pixel_type), draw_affine(generator)
        use_compression = bool(generator.integers(2))
        first_path = write_image(
            build_image(voxels, affine), tmp_path / f"{case_index}a{first_format}", use_compression
        )
        # Reading with SimpleITK, as a user's converter would, carries the first format's metadata into the second.
        image = sitk.ReadImage(first_path) if first_format in ITK_SUFFIXES else read_image(first_path)
        second_path = write_image(image, tmp_path / f"{case_index}b{second_format}", use_compression)
        assert_voxels_at_positions(read_image(second_path), voxels, affine)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp", ".nii.gz", ".nrrd", ".mha", ".vtk"])
def test_a_2d_image_converted_from_nifti_keeps_its_pixels(suffix, tmp_path):
    pixels = (VOXELS[0] // 4).astype(np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(pixels), tmp_path / "source.nii")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "source.nii"), tmp_path / f"converted{suffix}")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(tmp_path / f"converted{suffix}")), pixels)


def test_a_converted_label_map_overlaps_its_original_exactly(tmp_path):
    labels = np.kron(VOXELS[:3, :4, :4] % 4, np.ones((3, 3, 3))).astype(np.float32)
    paths = [tmp_path / "labels.nii", tmp_path / "labels.nrrd"]
    sitk.WriteImage(build_image(labels, OBLIQUE), paths[0])
    sitk.WriteImage(sitk.ReadImage(paths[0]), paths[1])
    assert regsure.overlap(paths).dice == 1


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".img", ".nrrd", ".mha", ".tif", ".mgz", ".2.nii"])
@pytest.mark.parametrize("pixel_type", [np.int16, np.float32])
def test_a_truncated_file_is_refused(suffix, pixel_type, tmp_path):
    path = write_image(build_image(VOXELS.astype(pixel_type), AXIAL), tmp_path / f"scan{suffix}", False)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


def test_a_header_that_claims_terabytes_is_refused(tmp_path):
    header = "NRRD0004\ntype: float\ndimension: 3\nsizes: 20000 20000 20000\nencoding: raw\nendian: little\n\n"
    (tmp_path / "huge.nrrd").write_text(header)
    with pytest.raises(InputError, match="8,000,000,000,000 voxels, over the limit"):
        read_image(tmp_path / "huge.nrrd")


@pytest.mark.parametrize("read", [read_image, regsure.read_transform, regsure.register_group, regsure.correct_motion])
def test_an_undecodable_path_is_refused(read, tmp_path):
    path = tmp_path / os.fsdecode(b"t\xeate.nrrd")
    path.write_bytes(write_image(build_image(VOXELS, AXIAL), tmp_path / "image.nrrd", False).read_bytes())
    with pytest.raises(InputError, match=r"t\\xeate.nrrd\) is not valid UTF-8"):
        read([path, path] if read is regsure.register_group else path)


def test_a_selector_must_apply_unless_it_is_part_of_the_file_name(tmp_path):
    path = write_image(build_image(VOXELS, AXIAL), tmp_path / "image#series=2.nrrd", False)
    assert_voxels_at_positions(read_image(path), VOXELS, AXIAL)
    with pytest.raises(InputError, match="has no echo to select"):
        read_image(f"{path.rename(tmp_path / 'image.nrrd')}#echo=2")


def test_images_and_hdf5_transforms_can_be_read_concurrently(tmp_path):
    sitk.WriteImage(sitk.Image(4, 4, 4, sitk.sitkUInt8), tmp_path / "image.nrrd")
    sitk.WriteTransform(sitk.TranslationTransform(3, (1, 2, 3)), str(tmp_path / "transform.h5"))

    def read_dimension(index):
        if index % 3:
            return read_image(tmp_path / "image.nrrd").GetDimension()
        return regsure.read_transform(tmp_path / "transform.h5").GetDimension()

    assert map_in_threads(read_dimension, range(300)) == [3] * 300


def write_nifti(path, voxels, sform, qform=None, byte_order="<", **fields):
    image = nibabel.Nifti1Image(voxels.T, None, nibabel.Nifti1Header(endianness=byte_order), dtype=voxels.dtype)
    image.set_qform(None if qform is None else RAS_TO_LPS @ qform, code=int(qform is not None))
    image.set_sform(None if sform is None else RAS_TO_LPS @ sform, code=2 * int(sform is not None))
    for name, value in fields.items():
        image.header[name] = value
    image.to_filename(path)
    return path


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("pixel_type", [np.int16, np.float32])
def test_nifti_values_are_rescaled(byte_order, pixel_type, tmp_path):
    voxels = VOXELS.astype(pixel_type)
    path = write_nifti(tmp_path / "scan.nii.gz", voxels, OBLIQUE, None, byte_order, scl_slope=0.5, scl_inter=-3)
    assert_voxels_at_positions(read_image(path), 0.5 * VOXELS - 3, OBLIQUE)


def test_nifti_keeps_nan(tmp_path):
    voxels = np.where(VOXELS < 100, np.nan, VOXELS).astype(np.float32)
    assert_voxels_at_positions(read_image(write_nifti(tmp_path / "scan.nii", voxels, AXIAL)), voxels, AXIAL)


def test_a_qform_alone_gives_the_geometry(tmp_path):
    generator = np.random.default_rng(0)
    for affine in [AXIAL, *(draw_affine(generator) for _ in range(20))]:
        path = write_nifti(tmp_path / "scan.nii", VOXELS, None, affine)
        assert_voxels_at_positions(read_image(path), VOXELS, RAS_TO_LPS @ nibabel.load(path).affine)


@pytest.mark.parametrize("qform", [AXIAL, OBLIQUE])
def test_the_sform_takes_precedence_and_a_disagreement_is_logged(qform, tmp_path, caplog):
    assert_voxels_at_positions(read_image(write_nifti(tmp_path / "scan.nii", VOXELS, OBLIQUE, qform)), VOXELS, OBLIQUE)
    assert ("RegSure used the sform" in caplog.text) == (qform is AXIAL)


def test_the_command_prints_once_that_it_used_the_sform(tmp_path, capsys):
    voxels = sitk.GetArrayFromImage(simulate_head(2))[None, ::2, ::2]
    path = write_nifti(tmp_path / "scan.nii", voxels, AXIAL, OBLIQUE)
    reference = write_nifti(tmp_path / "reference.nii", voxels, AXIAL)
    assert main(["group", str(path), str(reference), "--model", "rigid", "-o", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().err.count("RegSure used the sform") == 1


def test_nifti_micrometres_become_millimetres(tmp_path):
    path = write_nifti(tmp_path / "scan.nii", VOXELS, OBLIQUE, xyzt_units=3)
    for source in (path, nibabel.load(path)):
        assert_voxels_at_positions(read_image(source), VOXELS, np.diag([1e-3, 1e-3, 1e-3, 1]) @ OBLIQUE)


def test_a_singular_sform_is_refused(tmp_path):
    path = write_nifti(tmp_path / "scan.nii", VOXELS, AXIAL)
    content = bytearray(path.read_bytes())
    content[312:328] = bytes(16)  # srow_z
    path.write_bytes(content)
    with pytest.raises(InputError, match="singular"):
        read_image(path)


SHEARED = OBLIQUE @ np.array([[1, 0.1, 0.2, 0], [0, 1, 0.4, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mgz"])
def test_sheared_axes_are_resampled_to_an_orthogonal_grid(suffix, tmp_path):
    positions, path = compute_positions(VOXELS.shape, SHEARED), tmp_path / f"scan{suffix}"
    voxels = evaluate_ramp(positions).astype(np.float32)
    write_nifti(path, voxels, SHEARED) if suffix == ".nii" else write_image(build_image(voxels, SHEARED), path, False)
    image = read_image(path)
    directions = np.reshape(image.GetDirection(), (3, 3))
    np.testing.assert_allclose(directions.T @ directions, np.eye(3), atol=1e-6)
    assert_ramp_at_positions(image, positions[:, 2:-2, 2:-2])


def test_removing_shear_adds_no_values_to_a_label_map(tmp_path):
    labels = np.kron(10 * (VOXELS[:2, :3, :3] % 3), np.ones((4, 4, 4), np.int16))
    (channel,) = read_label_file(write_nifti(tmp_path / "labels.nii", labels, SHEARED), "labels").channels
    assert np.unique(channel).tolist() == [0, 10, 20]


@pytest.mark.parametrize("origin_source", ["centre", "originator", "mat file"])
def test_analyze_has_the_geometry_that_spm_gives_it(origin_source, tmp_path, caplog):
    image = nibabel.Spm2AnalyzeImage(VOXELS.T, RAS_TO_LPS @ OBLIQUE)
    if origin_source == "originator":
        image.header["origin"][:3] = (4, 7, 2)
    image.to_filename(tmp_path / "scan.hdr")
    if origin_source != "mat file":
        (tmp_path / "scan.mat").unlink()
    expected_affine = RAS_TO_LPS @ nibabel.load(tmp_path / "scan.hdr").affine
    assert_voxels_at_positions(read_image(tmp_path / "scan.img"), VOXELS, expected_affine)
    assert "Analyze" in caplog.text


@pytest.mark.parametrize(("suffix", "format_name"), [(".mgz", "MGH/MGZ"), (".2.nii", "NIfTI-2")])
def test_without_nibabel_the_error_names_the_format_and_the_extra(suffix, format_name, tmp_path, monkeypatch):
    image = build_image(VOXELS, OBLIQUE)
    path = write_image(image, tmp_path / f"scan{suffix}", False)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(InputError, match=rf"{format_name} format.*regsure\[nibabel\]"):
        read_image(path)
    assert_voxels_at_positions(read_image(write_image(image, tmp_path / "scan.nii", False)), VOXELS, OBLIQUE)


@pytest.mark.parametrize(
    ("fields", "affine"),
    [
        (
            "space: RAS\nspace directions: (25,0,0) (0,25,0) (0,0,50)\nspace origin: (100,200,300)\n"
            'space units: "µm" "um" "microns"',
            build_affine((-0.025, -0.025, 0.05), origin=(-0.1, -0.2, 0.3)),
        ),
        ('spacings: 0.1 0.2 0.3\nunits: "cm" "cm" "cm"', build_affine((1, 2, 3), origin=(0, 0, 0))),
    ],
)
def test_nrrd_lengths_become_millimetres(fields, affine, tmp_path):
    header = f"NRRD0005\ntype: short\ndimension: 3\nsizes: 12 10 6\nendian: little\nencoding: raw\n{fields}\n\n"
    (tmp_path / "scan.nrrd").write_bytes(header.encode() + VOXELS.tobytes())
    assert_voxels_at_positions(read_image(tmp_path / "scan.nrrd"), VOXELS, affine)


TIFF_OPTIONS = {
    "ImageJ": {"imagej": True, "resolution": (2, 4), "metadata": {"unit": "micron", "spacing": 3}},
    "OME": {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}},
    "OME BigTIFF": {
        "ome": True,
        "bigtiff": True,
        "metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}
        | {"PhysicalSizeYUnit": "µm"},
    },
}


@pytest.mark.parametrize("variant", TIFF_OPTIONS)
def test_tiff_calibration_becomes_millimetres_and_channels_need_a_selector(variant, tmp_path):
    options, path = TIFF_OPTIONS[variant], tmp_path / "stack.tif"
    channels = np.stack([VOXELS, VOXELS + 1], axis=1).astype(np.uint16)
    tifffile.imwrite(path, channels, **options | {"metadata": options["metadata"] | {"axes": "ZCYX"}})
    with pytest.raises(InputError, match="2 channels"):
        read_image(path)
    affine = build_affine((5e-4, 2.5e-4, 3e-3), origin=(0, 0, 0))
    assert_voxels_at_positions(read_image(f"{path}#channel=2"), VOXELS + 1, affine)


def test_an_unknown_length_unit_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "image.tif", VOXELS[0], imagej=True, metadata={"unit": "furlong"})
    with pytest.raises(InputError, match="unknown length unit 'furlong'"):
        read_image(tmp_path / "image.tif")


@pytest.mark.parametrize("mode", ["LA", "P", "RGB", "RGBA"])
def test_a_grey_picture_is_read_as_grey_in_any_png_mode(mode, tmp_path):
    pixels = (VOXELS[0] // 4).astype(np.uint8)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "picture.png")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(tmp_path / "picture.png")), pixels)


def test_an_rgb_array_is_read_like_its_png_and_an_ambiguous_one_is_refused(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "picture.png")
    expected = sitk.GetArrayFromImage(read_image(tmp_path / "picture.png"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(pixels)), expected)
    assert read_image(pixels % 4).GetDimension() == 3
    with pytest.raises(InputError, match="could be an RGB picture"):
        read_image(pixels / 255)


def test_nibabel_and_ants_images_are_accepted():
    spacing = np.linalg.norm(OBLIQUE[:3, :3], axis=0)
    ants_image = SimpleNamespace(
        numpy=lambda: VOXELS.T,
        origin=tuple(OBLIQUE[:3, 3]),
        spacing=tuple(spacing),
        direction=OBLIQUE[:3, :3] / spacing,
        has_components=False,
    )
    for source in (nibabel.Nifti1Image(VOXELS.T[..., None], RAS_TO_LPS @ OBLIQUE), ants_image):
        assert_voxels_at_positions(read_image(source), VOXELS, OBLIQUE)


def test_a_vector_nifti_has_the_same_components_as_a_file_and_as_a_nibabel_image(tmp_path):
    vectors = np.stack([VOXELS, -VOXELS, 2 * VOXELS], axis=-1).astype(np.float32)
    sitk.WriteImage(build_image(vectors, OBLIQUE), tmp_path / "field.nii.gz")
    for source in (tmp_path / "field.nii.gz", nibabel.load(tmp_path / "field.nii.gz")):
        assert_voxels_at_positions(read_raw_image(source, "field"), vectors, OBLIQUE)
