"""Comparison of the labels that the user picks, and each label's centroid distance."""

import numpy as np
import pytest
import SimpleITK as sitk
from pytest import approx
from scipy import ndimage

import regsure
from label_cases import create_cube, create_image, draw_label_patches, draw_memberships
from regsure.cli import main
from regsure.files.segments import set_segment_metadata


def create_segmentation(masks_by_name):
    layers = create_image(np.stack([*masks_by_name.values(), 0 * create_cube(0)], axis=-1), vector=True)
    return set_segment_metadata(layers, [(name, layer, 1) for layer, name in enumerate(masks_by_name)])


def get_dice_by_name(result):
    return {row.name: row.dice for row in result.labels}


FIRST = create_segmentation(
    {"GTV": create_cube(2), "CTV": create_cube(1, 8), "node, left": create_cube(10, 2), "a=b": create_cube(10, 2)}
)
SECOND = create_segmentation({"GTV_Mass": create_cube(2), "CTV": create_cube(9)})


@pytest.mark.parametrize(
    "label_mapping", [{"GTV": "GTV_Mass"}, [("gtv", "gtv mass")], ["GTV = GTV_Mass"], "GTV=GTV_Mass"]
)
def test_mapped_segments_are_compared_whatever_their_names(label_mapping):
    assert get_dice_by_name(regsure.overlap([FIRST, SECOND], label_mapping=label_mapping)) == {"GTV / GTV_Mass": 1}


def test_segmentations_of_one_segment_each_need_no_mapping():
    result = regsure.overlap([create_segmentation({name: create_cube(2)}) for name in ("GTV", "GTV_Mass")])
    assert get_dice_by_name(result) == {"GTV / GTV_Mass": 1}
    assert [finding.code for finding in result.findings] == [regsure.FindingCode.SINGLE_LABELS_MATCHED]


def test_segments_are_compared_within_one_segmentation():
    result = regsure.overlap([FIRST], label_mapping=["GTV=CTV", 'node, left="a=b"'])
    assert get_dice_by_name(result) == approx({"GTV / CTV": 2 * 216 / (216 + 512), "node, left / a=b": 1})
    assert result.labels[0].volumes == (216, 512)


def test_a_mapping_merges_labels_and_pairs_values_with_names():
    halves = create_cube(2) + create_cube((2, 2, 5), 6) * create_cube(2)
    for label_mapping in ([([1, 2], "GTV")], ["1,2=GTV"], ["left,right=GTV"]):
        result = regsure.overlap([halves, FIRST], label_mapping=label_mapping, colour_table={1: "left", 2: "right"})
        assert get_dice_by_name(result) == {"left + right / GTV": 1}
    channels = np.stack([0.25 * create_cube(2), 0.5 * create_cube(2)])
    assert regsure.overlap([channels, create_cube(2, value=7)], label_mapping=["1,2=7"]).tanimoto == approx(0.75)


def test_a_row_has_an_entry_for_each_map_or_one_for_all_but_the_first():
    label_maps = [create_cube(2, value=value) for value in (3, 5, 5)]
    assert regsure.overlap(label_maps, label_mapping={3: 5}).dice == 1
    assert regsure.overlap(label_maps, label_mapping=[(3, None, 5)]).labels[0].volumes == (216, 0, 216)
    assert regsure.overlap(label_maps, label_mapping=["3=5=9"]).labels[0].volumes == (216, 216, 0)
    assert regsure.fuse_labels(label_maps, label_mapping=["3=5=5"]).volumes[0].low == 216


@pytest.mark.parametrize(
    ("label_mapping", "message"),
    [
        ({"GTV": "GTV"}, "label 'GTV', which the map #2 does not have. Choose from: 'GTV_Mass', 'CTV'"),
        ({1: "CTV"}, "label 1, which the map #1 does not have"),
        (["GTV"], "pairs no labels"),
        ([], "pairs no labels"),
        (["CTV=CTV=CTV"], "row of 3 entries for 2 label maps"),
        (["CTV=CTV", "ctv=ctv"], "two rows for the label 'CTV'"),
    ],
)
def test_an_unusable_mapping_is_refused(label_mapping, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.overlap([FIRST, SECOND], label_mapping=label_mapping)


def test_the_command_takes_a_mapping_within_one_file(tmp_path):
    sitk.WriteImage(FIRST, path := str(tmp_path / "plan.seg.nrrd"))
    assert main(["overlap", path, "--label-mapping", "GTV=CTV", "--distances", "-o", str(tmp_path / "out")]) == 0
    (row,) = regsure.load_result(tmp_path / "out").labels
    assert (row.name, row.hausdorff, row.centroid_distance) == ("GTV / CTV", approx(3**0.5), 0)
    header = (tmp_path / "out" / "labels.csv").read_text("utf-8").splitlines()[0]
    assert {"volume_1_mm3", "volume_2_mm3", "centroid_distance_mm"} <= set(header.split(","))


@pytest.mark.parametrize("is_fuzzy", [False, True])
def test_centroids_are_centres_of_mass_in_physical_space(is_fuzzy):
    direction = sitk.Euler3DTransform((0, 0, 0), 0.3, -0.2, 0.5).GetMatrix()
    arrays = [
        draw_memberships(seed)[0] if is_fuzzy else (draw_label_patches(seed) > 1).astype(np.uint8) for seed in range(3)
    ]
    images = [create_image(array, (0.7, 1.1, 2.5), (10, -20, 30), direction) for array in arrays]
    expected = np.array(
        [images[0].TransformContinuousIndexToPhysicalPoint(ndimage.center_of_mass(array)[::-1]) for array in arrays]
    )
    distances = np.linalg.norm(expected - np.roll(expected, 1, axis=0), axis=1)
    (row,) = regsure.overlap(images).labels
    assert np.array(row.centroids) == approx(expected)
    assert row.centroid_distance == approx(distances.mean())
    assert regsure.overlap(images[:2]).labels[0].centroid_distance == approx(distances[1])


def test_a_label_in_one_map_has_no_centroid_distance():
    (row,) = regsure.overlap([0 * create_cube(2), create_cube(2)]).labels
    assert (row.centroids, row.centroid_distance) == ((None, (4.5, 4.5, 4.5)), None)
