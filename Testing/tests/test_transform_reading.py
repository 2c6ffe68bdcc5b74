"""Each transform format, written here from its specification, is read as the mapping that it defines."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import regsure
from regsure import InputError
from transform_cases import (
    FIXED_AFFINE,
    FIXED_INDICES,
    FIXED_POINTS,
    FIXED_SIZE,
    FIXED_TO_MOVING,
    MOVING_AFFINE,
    MOVING_SIZE,
    RAS_TO_LPS,
    convert_to_fsl_coordinates,
    create_affine_transform,
    create_bspline,
    create_fixed_image,
    create_matrix,
    create_moving_image,
    format_rows,
    map_linearly,
    map_nonlinearly,
    map_with_itk,
)

RAS_MATRIX = RAS_TO_LPS @ FIXED_TO_MOVING @ RAS_TO_LPS
IMAGES = {"fixed": create_fixed_image(), "moving": create_moving_image()}
VOXEL_CENTRES = nib.affines.apply_affine(FIXED_AFFINE, FIXED_INDICES)
POSITIONS = map_nonlinearly(VOXEL_CENTRES)
RAS_SIGNS = np.array([-1, -1, 1])
FSL_FIXED = convert_to_fsl_coordinates(VOXEL_CENTRES, FIXED_AFFINE, FIXED_SIZE)
FSL_POSITIONS = convert_to_fsl_coordinates(POSITIONS, MOVING_AFFINE, MOVING_SIZE)


def assert_mapping(source, expected, **options):
    np.testing.assert_allclose(map_with_itk(regsure.read_transform(source, **options)), expected, atol=1e-4)


def write_text(path, text):
    path.write_text(text)
    return path


def write_field(path, vectors, intent_code=0, **header_fields):
    nifti = nib.Nifti1Image(vectors.astype(np.float32), RAS_TO_LPS @ FIXED_AFFINE)
    for key, value in {"intent_code": intent_code, **header_fields}.items():
        nifti.header[key] = value
    nib.save(nifti, path)
    return path


def format_itk_entry(class_name, transform):
    parameters, fixed_parameters = (
        " ".join(map(str, get())) for get in (transform.GetParameters, transform.GetFixedParameters)
    )
    return f"Transform: {class_name}_3_3\nParameters: {parameters}\nFixedParameters: {fixed_parameters}\n"


def compute_flirt_matrix():
    fixed = FSL_FIXED.reshape(-1, 3)
    moving = convert_to_fsl_coordinates(map_linearly(VOXEL_CENTRES), MOVING_AFFINE, MOVING_SIZE).reshape(-1, 3)
    return np.vstack([np.linalg.lstsq(np.c_[moving, np.ones(len(moving))], fixed)[0].T, [0, 0, 0, 1]])


def test_matrices_are_transforms_in_lps():
    assert_mapping(FIXED_TO_MOVING, map_linearly(FIXED_POINTS))
    assert_mapping(FIXED_TO_MOVING.tolist(), map_linearly(FIXED_POINTS))
    assert_mapping([FIXED_TO_MOVING, FIXED_TO_MOVING], map_linearly(map_linearly(FIXED_POINTS)))
    with pytest.raises(InputError, match="last row"):
        regsure.read_transform(FIXED_TO_MOVING.T)


@pytest.mark.parametrize("class_name", ["Rigid3DTransform_double", "MatrixOffsetTransformBase_float"])
def test_older_itk_classes_are_affine_transforms(class_name, tmp_path):
    path = write_text(tmp_path / "old.tfm", format_itk_entry(class_name, create_affine_transform()))
    assert_mapping(path, map_linearly(FIXED_POINTS))


def test_an_itk3_bspline_is_added_to_its_bulk_transform(tmp_path):
    bspline = create_bspline()
    text = format_itk_entry("BSplineDeformableTransform_double", bspline)
    path = write_text(
        tmp_path / "old.tfm", text + format_itk_entry("AffineTransform_double", create_affine_transform())
    )
    assert_mapping(path, map_linearly(FIXED_POINTS) + map_with_itk(bspline) - FIXED_POINTS)


def test_a_bspline_that_slicer_saved_inverted_is_inverted(tmp_path):
    bspline = create_bspline()
    path = write_text(tmp_path / "inverse.tfm", format_itk_entry("InverseBSplineTransform_double", bspline))
    mapped = regsure.apply_to_points(path, map_with_itk(bspline), direction="fixed-to-moving")
    np.testing.assert_allclose(mapped, FIXED_POINTS, atol=1e-3)


@pytest.mark.parametrize("name", ["composite.tfm", "composite.h5"])
def test_a_composite_itk_file_keeps_its_order(name, tmp_path):
    composite = sitk.CompositeTransform([create_affine_transform(), create_bspline()])
    sitk.WriteTransform(composite, tmp_path / name)
    assert_mapping(tmp_path / name, map_with_itk(composite))


def test_an_mni_file_maps_moving_to_fixed_points_through_each_of_its_transforms(tmp_path):
    first = create_matrix((1, 1, 1), (20, 0, 5), (7, 1, 0))
    text = "MNI Transform File\n% Linear_Transform = 1;\n"
    text += f"Transform_Type = Linear;\nLinear_Transform =\n{format_rows(first[:3])};\n"
    text += (
        f"Transform_Type = Linear;\nInvert_Flag = True;\nLinear_Transform =\n{format_rows((first @ RAS_MATRIX)[:3])};\n"
    )
    assert_mapping(write_text(tmp_path / "talairach.xfm", text), map_linearly(FIXED_POINTS))


@pytest.mark.parametrize("lta_type", [0, 1])
def test_an_lta_file_maps_its_source_to_its_destination(lta_type, tmp_path):
    def format_volume(title, affine, size):
        spacing = nib.affines.voxel_sizes(affine)
        ras_affine = RAS_TO_LPS @ affine
        fields = dict(zip(("xras", "yras", "zras"), (ras_affine[:3, :3] / spacing).T, strict=True))
        fields |= {
            "volume": size,
            "voxelsize": spacing,
            "cras": nib.affines.apply_affine(ras_affine, np.divide(size, 2)),
        }
        return f"{title} volume info\nvalid = 1  # valid\n" + "".join(
            f"{k} = {format_rows([v])}" for k, v in fields.items()
        )

    voxel_matrix = np.linalg.inv(FIXED_TO_MOVING @ FIXED_AFFINE) @ MOVING_AFFINE
    matrix = np.linalg.inv(RAS_MATRIX) if lta_type else voxel_matrix
    text = f"type = {lta_type} # name\nnxforms = 1\nmean = 0 0 0\nsigma = 1\n1 4 4\n{format_rows(matrix)}"
    text += format_volume("src", MOVING_AFFINE, MOVING_SIZE) + format_volume("dst", FIXED_AFFINE, FIXED_SIZE)
    assert_mapping(write_text(tmp_path / "register.lta", text), map_linearly(FIXED_POINTS))


def test_a_bare_matrix_needs_its_convention(tmp_path):
    path = write_text(tmp_path / "affine.mat", format_rows(RAS_MATRIX).replace("\n", " \n"))
    assert_mapping(f"greedy:{path}", map_linearly(FIXED_POINTS))
    assert_mapping(path, map_linearly(FIXED_POINTS), format="niftyreg")
    for options in ({}, IMAGES):
        with pytest.raises(InputError, match=r"fsl:affine\.mat, greedy:affine\.mat"):
            regsure.read_transform(path, **options)


def test_a_flirt_matrix_is_relative_to_both_grids(tmp_path):
    plain_path = write_text(tmp_path / "plain.mat", format_rows(compute_flirt_matrix()))
    assert_mapping(plain_path, map_linearly(FIXED_POINTS), **IMAGES)
    with pytest.raises(InputError, match="bare matrix"):
        regsure.apply_to_image(plain_path, IMAGES["moving"], IMAGES["fixed"])
    with pytest.raises(InputError, match="needs the moving image"):
        regsure.read_transform(f"fsl:{plain_path}", fixed=IMAGES["fixed"])

    hexadecimal_text = "".join(
        "".join(f"{value.hex()}  " for value in row) + "\n" for row in compute_flirt_matrix().tolist()
    )
    flirt_path = write_text(tmp_path / "flirt.mat", hexadecimal_text)
    expected = sitk.Resample(IMAGES["fixed"], IMAGES["moving"], create_affine_transform().GetInverse())
    for source, direction in ((flirt_path, "fixed-to-moving"), (f"inverse:{flirt_path}", "moving-to-fixed")):
        actual = regsure.apply_to_image(source, IMAGES["fixed"], IMAGES["moving"], direction=direction)
        np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), atol=1e-6)


FIELDS = {
    "ANTs": ("warp.nii.gz", POSITIONS - VOXEL_CENTRES, {"intent_code": 1007}),
    "NIfTI displacements": ("warp.nii", (POSITIONS - VOXEL_CENTRES) * RAS_SIGNS, {"intent_code": 1006}),
    "NiftyReg positions": ("def.nii", POSITIONS * RAS_SIGNS, {"intent_code": 1007, "intent_name": "NREG_TRANS"}),
    "NiftyReg displacements": (
        "disp.nii",
        (POSITIONS - VOXEL_CENTRES) * RAS_SIGNS,
        {"intent_code": 1007, "intent_name": "NREG_TRANS", "intent_p1": 1},
    ),
    "SPM by intent name": ("field.nii", POSITIONS * RAS_SIGNS, {"intent_code": 1007, "intent_name": "Mapping"}),
    "SPM by file name": ("iy_subject.nii", POSITIONS * RAS_SIGNS, {}),
}


@pytest.mark.parametrize("tool", FIELDS)
def test_fields_are_read_in_their_tools_convention(tool, tmp_path):
    name, vectors, header_fields = FIELDS[tool]
    assert_mapping(write_field(tmp_path / name, vectors[:, :, :, None], **header_fields), map_nonlinearly(FIXED_POINTS))


@pytest.mark.parametrize("vectors", [FSL_POSITIONS, FSL_POSITIONS - FSL_FIXED], ids=["absolute", "relative"])
def test_fnirt_warps_are_absolute_or_relative(vectors, tmp_path):
    path = write_field(tmp_path / "warp.nii.gz", vectors, 2006)
    assert_mapping(path, map_nonlinearly(FIXED_POINTS), moving=IMAGES["moving"])


def test_fnirt_coefficients_are_added_to_the_inverse_of_their_affine(tmp_path):
    coefficients, knot_spacing = np.random.default_rng(0).normal(0, 2, (5, 5, 4, 3)), np.array([4, 3, 3])
    nifti = nib.Nifti1Image(coefficients.astype(np.float32), None)
    nifti.header.set_zooms((*knot_spacing, 1))
    nifti.header.set_sform(compute_flirt_matrix(), code=1)
    nifti.header["intent_code"] = 2007
    for axis, spacing in enumerate(nib.affines.voxel_sizes(FIXED_AFFINE)):
        nifti.header[f"intent_p{axis + 1}"] = spacing
    nib.save(nifti, tmp_path / "coefficients.nii")
    mapped = map_with_itk(regsure.read_transform(tmp_path / "coefficients.nii", **IMAGES))

    fixed = convert_to_fsl_coordinates(FIXED_POINTS, FIXED_AFFINE, FIXED_SIZE)
    knot_indices = (fixed / nib.affines.voxel_sizes(FIXED_AFFINE) / knot_spacing + 1).T
    spline = np.transpose(
        [
            ndimage.map_coordinates(axis, knot_indices, mode="grid-constant", prefilter=False)
            for axis in np.moveaxis(coefficients, -1, 0)
        ]
    )
    expected = nib.affines.apply_affine(np.linalg.inv(compute_flirt_matrix()), fixed) + spline
    np.testing.assert_allclose(convert_to_fsl_coordinates(mapped, MOVING_AFFINE, MOVING_SIZE), expected, atol=1e-3)


def test_a_niftyreg_control_point_grid_is_a_cubic_spline_of_positions(tmp_path):
    vectors = (POSITIONS * RAS_SIGNS)[:, :, :, None]
    path = write_field(tmp_path / "cpp.nii", vectors, 1007, intent_name="NREG_TRANS", intent_p1=2)
    indices = nib.affines.apply_affine(np.linalg.inv(FIXED_AFFINE), FIXED_POINTS).T
    assert_mapping(
        path,
        np.transpose([ndimage.map_coordinates(POSITIONS[..., axis], indices, prefilter=False) for axis in range(3)]),
    )


def test_a_niftyreg_spline_includes_the_border_of_its_support_in_spite_of_rounding(tmp_path):
    vectors = (POSITIONS * RAS_SIGNS)[:, :, :, None]
    transform = regsure.read_transform(
        write_field(tmp_path / "cpp.nii", vectors, intent_name="NREG_TRANS", intent_p1=2)
    )
    outside, inside = map_with_itk(transform, nib.affines.apply_affine(FIXED_AFFINE, [[0.9999, 4, 4], [1.0001, 4, 4]]))
    np.testing.assert_allclose(outside, inside, atol=0.01)


def test_a_position_field_continues_as_its_affine_part_outside_its_grid(tmp_path):
    path = write_field(tmp_path / "y_subject.nii", (map_linearly(VOXEL_CENTRES) * RAS_SIGNS)[:, :, :, None])
    points = FIXED_POINTS + 200
    np.testing.assert_allclose(map_with_itk(regsure.read_transform(path), points), map_linearly(points), atol=1e-3)


def test_nan_in_an_spm_field_does_not_spread(tmp_path):
    vectors = (POSITIONS * RAS_SIGNS)[:, :, :, None]
    vectors[:2] = np.nan
    assert_mapping(
        write_field(tmp_path / "y_subject.nii", vectors, descrip="Deformation"), map_nonlinearly(FIXED_POINTS)
    )


@pytest.mark.parametrize(
    ("vectors", "intent_code", "prefix"),
    [((POSITIONS * RAS_SIGNS)[:, :, :, None], 1007, "spm"), (FSL_POSITIONS - FSL_FIXED, 0, "fsl")],
)
def test_a_field_without_a_stated_convention_needs_a_prefix(vectors, intent_code, prefix, tmp_path):
    path = write_field(tmp_path / "field.nii", vectors, intent_code)
    with pytest.raises(InputError, match="does not state its convention"):
        regsure.read_transform(path, **IMAGES)
    assert_mapping(f"{prefix}:{path}", map_nonlinearly(FIXED_POINTS), **IMAGES)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.tfm", "", "not in a supported format"),
        (
            "short.tfm",
            "Transform: AffineTransform_double_3_3\nParameters: 1 0 0 0 1\nFixedParameters: 0 0 0",
            "damaged",
        ),
        ("nan.tfm", "Transform: TranslationTransform_double_2_2\nParameters: nan 0\nFixedParameters:", "not numbers"),
        ("spline.tfm", "Transform: ThinPlateSplineKernelTransform_double_3_3\n", "ThinPlateSplineKernelTransform"),
        ("grid.xfm", "MNI Transform File\nTransform_Type = Grid_Transform;", "MNI Grid_Transform"),
        ("flat.xfm", f"MNI Transform File\nTransform_Type = Linear;\nLinear_Transform = {'0 ' * 12};", "singular"),
        ("register.lta", "type = 14\nnxforms = 1\n", "LTA of type 14"),
        ("volreg.1D", "1 0 0 0 0 1 0 0 0 0 1 0\n", "AFNI"),
        ("rp_bold.txt", "0 0 0 0 0 0\n" * 4, "motion parameters"),
        ("damaged.h5", "\0" * 100, "damaged"),
        ("talairach.m3z", "\0", "FreeSurfer morph"),
    ],
)
def test_unusable_files_are_refused_by_name(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        regsure.read_transform(write_text(tmp_path / name, text))


def test_a_nrrd_field_in_ras_space_needs_a_prefix(tmp_path):
    header = "NRRD0004\ntype: double\ndimension: 4\nspace: right-anterior-superior\nsizes: 3 2 2 2\nendian: little\n"
    header += "space directions: none (99,0,0) (0,99,0) (0,0,99)\nspace origin: (-50,-50,-50)\n"
    header += "kinds: vector domain domain domain\nencoding: raw\n\n"
    path = tmp_path / "field.nrrd"
    path.write_bytes(header.encode() + np.tile([1.0, 2, 3], 8).astype("<f8").tobytes())
    with pytest.raises(InputError, match="RAS space"):
        regsure.read_transform(path)
    assert_mapping(f"ras-displacement-field:{path}", FIXED_POINTS + np.array([-1, -2, 3]))


def test_an_image_is_not_a_transform(tmp_path):
    for name in ("image.nii.gz", "image.nrrd"):
        sitk.WriteImage(IMAGES["fixed"], tmp_path / name)
        with pytest.raises(InputError, match="not a displacement field"):
            regsure.read_transform(tmp_path / name)
