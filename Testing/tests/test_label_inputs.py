"""Label maps in every supported form give the same overlap, or one InputError."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pytest import approx
from scipy import ndimage

import regsure
from label_cases import (
    compute_expected_overlap,
    create_cube,
    create_image,
    draw_label_patches,
    draw_memberships,
    encode_one_hot,
    get_label_values,
)
from regsure.files.colour_tables import read_colour_table
from regsure.files.segments import set_segment_metadata

FIRST, SECOND = draw_label_patches(1), draw_label_patches(2)
EXPECTED_TANIMOTO = compute_expected_overlap([encode_one_hot(FIRST), encode_one_hot(SECOND)])[0]


def write_image(path, content):
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(content if isinstance(content, sitk.Image) else create_image(content), path)
    return path


def create_blurred_cube(shift):
    return ndimage.gaussian_filter(create_cube(4 + shift, 8).astype(float), 1.0, truncate=3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(np.float32),
        lambda a: a * 0.9999,
        lambda a: a.astype(np.int64) * 3_000_000_000,
        lambda a: a.astype(np.float32) * 1_000_000,
        lambda a: -a.astype(np.int16),
        lambda a: np.asfortranarray(a.astype(">u2")),
        lambda a: a.repeat(2, axis=2)[:, :, ::2],
        lambda a: a[None],
        lambda a: np.where(a == 0, np.nan, a),
    ],
)
def test_label_values_are_decoded_from_any_storage_type(convert):
    result = regsure.overlap([convert(FIRST), convert(SECOND)])
    assert result.tanimoto == approx(EXPECTED_TANIMOTO, abs=1e-12)
    assert len(result.labels) == 3 and not result.fuzzy


def test_too_many_labels_are_refused():
    with pytest.raises(regsure.InputError, match="89,999 labels, over the limit"):
        regsure.overlap([np.arange(90_000).reshape(300, 300)] * 2, kind="labels")


def test_non_finite_voxels_are_counted():
    for scale in (1, 0.5):
        with_non_finite = scale * create_cube(2).astype(float)
        with_non_finite[-1, -1, -3:] = np.nan, np.inf, -np.inf
        result = regsure.overlap([with_non_finite, scale * create_cube(2)])
        assert (result.tanimoto, result.maps[0].missing) == (1, 3)


def test_masks_of_1_and_255_are_one_label_but_other_numbers_are_not():
    assert (
        regsure.overlap(
            [create_cube(2), create_cube(2, value=255), create_cube(2) * 0.9999, create_cube(2) > 0]
        ).tanimoto
        == 1
    )
    assert get_label_values(regsure.overlap([create_cube(2, value=255)] * 2)) == {255: 1}
    assert get_label_values(regsure.overlap([create_cube(2), create_cube(2, value=7)])) == {1: 0, 7: 0}
    assert get_label_values(regsure.overlap([create_cube(2) * 0.5, create_cube(2, value=7)])) == {7: 0.5}


def test_probabilities_from_0_to_255_are_distinguished_from_labels():
    stored = [np.rint(255 * create_blurred_cube(shift)).astype(np.uint8) for shift in (0, 1)]
    expected = compute_expected_overlap([[array / 255] for array in stored])[0]
    assert regsure.overlap(stored).tanimoto == approx(expected, abs=1e-12)
    assert regsure.overlap([stored[0], stored[1] / 255]).tanimoto == approx(expected, abs=1e-12)
    assert len(regsure.overlap(stored, kind="labels").labels) > 16
    many_labels = np.random.default_rng(0).permutation(256).reshape(16, 16).repeat(4, 0).repeat(4, 1)
    assert len(regsure.overlap([many_labels, many_labels]).labels) == 255


def test_ambiguous_values_are_refused_until_their_kind_is_given():
    percent = [np.rint(100 * create_blurred_cube(shift)) for shift in (0, 1)]
    with pytest.raises(regsure.InputError, match=r"#1 holds many integers up to 100.*--kind labels"):
        regsure.overlap(percent)
    assert regsure.overlap(percent, full_scale=100).tanimoto == approx(
        compute_expected_overlap([[p / 100] for p in percent])[0]
    )
    with_mask = regsure.overlap([percent[0], create_cube(4, 8)], full_scale=100).tanimoto
    assert with_mask == approx(compute_expected_overlap([[percent[0] / 100], [create_cube(4, 8)]])[0])
    assert regsure.overlap([100 * encode_one_hot(FIRST), SECOND], kind="labels", full_scale=100).tanimoto == approx(
        EXPECTED_TANIMOTO
    )
    scan = (1000.0 * FIRST.repeat(4, axis=2) + np.random.default_rng(0).normal(0, 20, (9, 14, 48))).astype(np.int16)
    with pytest.raises(regsure.InputError, match="grey levels"):
        regsure.overlap([scan, scan])
    with pytest.raises(regsure.InputError, match="neither label values"):
        regsure.overlap([ndimage.uniform_filter(FIRST.astype(float), 2), SECOND])
    with pytest.raises(regsure.InputError, match="probabilities of one label"):
        regsure.overlap([0.5 * (FIRST > 0), SECOND])
    with pytest.raises(regsure.InputError, match="2 and 3 channels"):
        regsure.overlap([draw_memberships(1, label_count=2), draw_memberships(2)])


@pytest.mark.parametrize("form", ["4d.nii.gz", "4d.nrrd", "vector.nii", "vector.mha", "scaled.nii", "folder", "list"])
def test_probability_maps_in_every_form(form, tmp_path):
    expected = [np.rint(draw_memberships(seed) * 255) / 255 for seed in (1, 2)]

    def stored(channels, path):
        if form == "list":
            return list(channels)
        if form == "folder":
            for number, channel in enumerate(channels):
                write_image(path / f"läbel {number}.nii.gz", channel)
            return path
        if form == "scaled.nii":
            big_endian = nibabel.Nifti1Header(endianness=">")
            big_endian.set_data_dtype("i2")
            nibabel.Nifti1Image(channels.T, np.diag([-1, -1, 1, 1]), big_endian).to_filename(path)
            return path
        bytes_last = np.rint(np.moveaxis(channels, 0, -1) * 255).astype(np.uint8)
        return write_image(path, channels if form.startswith("4d") else create_image(bytes_last, vector=True))

    result = regsure.overlap([stored(array, tmp_path / f"{index} {form}") for index, array in enumerate(expected)])
    assert list(get_label_values(result).values()) == approx(
        compute_expected_overlap(expected)[1], abs=1e-4 if "scaled" in form else 1e-12
    )


def test_a_truncated_probability_file_is_refused(tmp_path):
    for name in ("cut.nii", "cut.nii.gz"):
        path = write_image(tmp_path / name, draw_memberships(1, (10, 20, 20)))
        path.write_bytes(path.read_bytes()[:-3000])
        with pytest.raises(regsure.InputError, match=r"cut.*truncated"):
            regsure.overlap([path, path])


def test_a_softmax_background_is_left_out_and_its_labels_match_a_label_map():
    labels = [np.pad(array, 1) for array in (FIRST, SECOND)]
    softmax = np.concatenate([[labels[0] == 0], encode_one_hot(labels[0])])
    for channels, first_label in (
        (softmax, None),
        (np.roll(softmax, -1, axis=0), None),
        (softmax, 0),
        (softmax[1:], None),
    ):
        assert regsure.overlap([channels, labels[1]], first_label=first_label).tanimoto == approx(EXPECTED_TANIMOTO)


def test_grey_and_coloured_pictures(tmp_path):
    arrays = [draw_label_patches(seed, (30, 30)) for seed in (1, 2)]
    palette = np.array([(0, 0, 0), (255, 0, 0), (0, 128, 0), (40, 0, 200)], np.uint8)
    for index, array in enumerate(arrays):
        Image.fromarray(array).convert("RGB").save(tmp_path / f"grey{index}.png")
        Image.fromarray(palette[array]).quantize(4).save(tmp_path / f"colour{index}.png")
    for name in ("grey", "colour"):
        assert regsure.overlap(sorted(tmp_path.glob(f"{name}*"))).tanimoto == approx(regsure.overlap(arrays).tanimoto)


def write_segmentation(path, layers, segments, **geometry):
    return write_image(
        path, set_segment_metadata(create_image(np.stack(layers, axis=-1), vector=True, **geometry), segments)
    )


def test_segments_match_by_name_across_numbers_layers_and_extents(tmp_path):
    liver, tumour = create_cube(2, 10), create_cube(4, 4)
    first = write_segmentation(
        tmp_path / "a.seg.nrrd", [liver, tumour], [("Léber", 0, 1), ("tumour", 1, 1), ("cyst", 0, 2)]
    )
    crop = (slice(2, 13),) * 3
    layers = [5 * create_cube((4, 4, 5), 4)[crop], 9 * liver[crop]]
    second = write_segmentation(tmp_path / "b.seg.nrrd", layers, [("Tumour", 0, 5), ("Léber", 1, 9)], origin=(2, 2, 2))
    result = regsure.overlap([first, second])
    assert {row.name.lower(): row.tanimoto for row in result.labels} == {"léber": 1, "tumour": 0.6}
    assert result.absent == ("cyst",)
    duplicate_names = write_segmentation(tmp_path / "c.seg.nrrd", [liver, tumour], [("liver", 0, 1), ("liver", 1, 1)])
    with pytest.raises(regsure.InputError, match="2 segments named 'liver'"):
        regsure.overlap([first, duplicate_names])


def test_a_colour_table_names_plain_labels_and_matches_them_to_segments(tmp_path):
    segments = [("left lung", 0, 3), ("heart", 0, 1), ("aorta", 0, 2)]
    named = write_segmentation(tmp_path / "a.seg.nrrd", [np.array([0, 3, 1, 2], np.uint8)[FIRST]], segments)
    names = {1: "left_lung", 2: "Heart", 3: "aorta", 4: "unused"}
    assert regsure.overlap([named, SECOND], colour_table=names).tanimoto == approx(EXPECTED_TANIMOTO)
    with pytest.raises(regsure.InputError, match="named segments but #2 has only label values"):
        regsure.overlap([named, SECOND])
    tables = [{1: "a", 2: "b", 3: "c"}, {2: "a", 4: "b", 6: "c"}]
    assert regsure.overlap([FIRST, 2 * SECOND], colour_table=tables).tanimoto == approx(EXPECTED_TANIMOTO)
    rows = regsure.overlap([FIRST, SECOND], colour_table={1: "same", 2: "same"}).labels
    assert [(row.label, row.name) for row in rows] == [(1, "same (1)"), (2, "same (2)"), (3, "3")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("slicer.ctbl", "# Color table file\n1 left_lung 255 59 21 255\n\n2 (none) 0 0 0 0\n17 C1 1 2 3 255\n"),
        ("slicer.csv", "LabelValue,Name,Color_R,Color_G,Color_B,Color_A\n1,left lung,1,2,3,255\n17,C1,1,2,3,255\n"),
        ("excel.csv", "\ufeffName;LabelValue\r\nleft lung;1\r\nC1;17\r\n"),
        ("titled.csv", "Our atlas;\r\n;\r\nLABEL;Structure\r\n1,0;left lung\r\n;\r\n17,0;C1\r\n"),
        ("bare.csv", "1,left lung\n17,C1\n"),
        ("freesurfer.txt", "#No. Label Name: R G B A\n1   left_lung    70 130 180 0\n17\tC1\t1 2 3 0\n"),
        ("snap.txt", '# ITK-SnAP\n  1  255 0 0  1 1 1  "left lung"\n 17  0 9 0  0.5 1 1  "C1"\n'),
    ],
)
def test_colour_table_formats(name, text, tmp_path):
    (path := tmp_path / name).write_bytes(text.encode())
    assert read_colour_table(path) == {1: "left lung", 17: "C1"}


def test_a_colour_table_with_a_bad_line_is_refused(tmp_path):
    (path := tmp_path / "bad.ctbl").write_text("1 a 0 0 0 255\nliver 2\n")
    with pytest.raises(regsure.InputError, match="Line 2 of the colour table"):
        read_colour_table(path)
