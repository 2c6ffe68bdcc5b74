"""Segmentation from atlases: the local weights on given registrations, and the whole call on simulated subjects."""

import csv
import pickle
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk
from pytest import approx
from scipy import ndimage

import regsure
from label_cases import create_image
from regsure import FindingCode, Verdict
from regsure.assessment.fusion_rules import check_atlases
from regsure.cli import main
from regsure.images.grid import Grid
from regsure.images.volume import prepare_volume
from regsure.labels.intensity_refinement import refine_by_intensity
from regsure.labels.label_map import AlignedLabelMaps
from regsure.labels.label_volumes import measure_segmented_volumes
from regsure.labels.local_fusion import WarpedAtlas, fuse_by_local_match
from regsure.labels.probability_maps import LabelProbabilities
from regsure.labels.run_length import EMPTY_REGION, RunLengthRegion, encode_region

SHAPE = (72, 80)


@cache
def simulate_subject(seed):
    """Return an image and its labels: one textured anatomy with two structures, under a random smooth warp."""
    rng = np.random.default_rng(seed)
    warp = ndimage.gaussian_filter(rng.normal(size=(2, *SHAPE)), (0, 10, 10), mode="wrap")
    y, x = np.indices(SHAPE) + 2 * warp / warp.std()
    labels = (np.hypot(y - 30, x - 28) < 9) + 2 * (np.hypot((y - 42) / 1.5, x - 52) < 7)
    texture = ndimage.gaussian_filter(np.random.default_rng(99).normal(size=SHAPE), 2.5)
    tissue = 1 + 0.4 * ndimage.map_coordinates(np.sign(texture), [y, x], order=1, mode="nearest")
    intensities = np.choose(labels, [tissue, 2.2, 0.1]) * (np.hypot((y - 36) / 30, (x - 40) / 34) < 1)
    intensities = ndimage.gaussian_filter(intensities, 0.7) + rng.normal(0, 0.03, SHAPE)
    return create_image(intensities.astype(np.float32), (1.5, 1.5)), create_image(labels.astype(np.uint8), (1.5, 1.5))


def list_atlases(atlas_count):
    return map(list, zip(*map(simulate_subject, range(1, atlas_count + 1)), strict=True))


def fuse_masks(target, atlas_images, atlas_masks, error_radii=None):
    """Fuse atlases that are already on the target's grid. Return the fused mask and the atlases' weights."""
    volume = prepare_volume(create_image(target), "target")
    names, regions = tuple(map(str, range(len(atlas_masks)))), [encode_region(1.0 * mask) for mask in atlas_masks]
    aligned = AlignedLabelMaps(volume.grid, names, (1,), ("1",), [regions], (), (0,) * len(names), ())
    atlases = [
        WarpedAtlas(values.astype(np.float16).ravel(), np.broadcast_to(radii, target.shape).astype("f4"), volume.grid)
        for values, radii in zip(atlas_images, error_radii or [1.0] * len(names), strict=True)
    ]
    probabilities, weights = fuse_by_local_match(aligned, atlases, volume, lambda *_: None)
    return sitk.GetArrayFromImage(probabilities.most_likely) == 1, weights


def create_band(start, stop):
    """Return a noisy image of a bright band of columns, and the band's mask."""
    mask = np.zeros((24, 48), bool)
    mask[:, start:stop] = True
    return mask + np.random.default_rng(start + stop).normal(0, 0.02, mask.shape), mask


@pytest.mark.parametrize("contrast", [1, -1])
def test_each_boundary_follows_the_minority_of_atlases_that_match_there(contrast):
    target, expected = create_band(14, 34)
    images, masks = zip(*(create_band(*bounds) for bounds in [(14, 37), (11, 34), (11, 37), (11, 37)]), strict=True)
    actual, weights = fuse_masks(target, [contrast * values for values in images], masks)
    assert (actual == expected).all()
    assert weights.sum() == approx(1) and weights[:2].min() > weights[2:].max()


def test_among_equally_matching_atlases_the_one_with_the_smaller_error_radius_decides():
    target, _ = create_band(4, 44)
    wide_mask, narrow_mask, is_top = create_band(14, 34)[1], create_band(20, 28)[1], np.arange(24)[:, None] < 12
    error_radii = [np.where(is_top, 0.5, 9), *[np.where(is_top, 9, 0.5)] * 2]
    actual, _ = fuse_masks(target, [target] * 3, [wide_mask, narrow_mask, narrow_mask], error_radii)
    assert (actual[:10] == wide_mask[:10]).all() and (actual[14:] == narrow_mask[14:]).all()


def test_the_local_search_corrects_an_error_that_all_atlases_share():
    target, expected = create_band(14, 34)
    values, mask = create_band(15, 33)
    assert (fuse_masks(target, [values] * 2, [mask] * 2)[0] == expected).all()


def test_an_atlas_does_not_vote_outside_its_field_of_view():
    target, expected = create_band(14, 34)
    is_covered = np.arange(24)[:, None] < 12
    images = [np.where(is_covered, target, np.nan)] * 3 + [create_band(13, 35)[0]]
    actual, _ = fuse_masks(target, images, [expected & is_covered] * 3 + [create_band(13, 35)[1]])
    assert actual[expected].all()


def test_refinement_moves_an_uncertain_boundary_onto_the_image_edge():
    target, expected = create_band(14, 34)
    priors = np.where(expected, 1, 0).astype(np.float32)
    priors[:, 13], priors[:, 33] = 0.55, 0.45
    volume = prepare_volume(create_image(target), "target")
    refined = refine_by_intensity(LabelProbabilities(volume.grid, (1,), ("1",), [encode_region(priors)], (0,)), volume)
    assert (sitk.GetArrayFromImage(refined.most_likely) == expected).all()
    assert (sitk.GetArrayFromImage(refined.probability(1)) == priors)[:, 14:33].all()


@pytest.mark.parametrize("atlas_count", [3, 10])
def test_the_volume_range_is_a_95_percent_prediction_interval(atlas_count):
    volumes = np.random.default_rng(0).normal(1000, 50, (2000, atlas_count + 1)).astype(int)
    regions = [[RunLengthRegion(np.array([0, volume]), float(volume)) for volume in row] for row in volumes]
    grid, labels = Grid((1, 2000), np.eye(3)), tuple(range(1, len(volumes) + 1))
    aligned = AlignedLabelMaps(grid, ("atlas",) * atlas_count, labels, labels, [row[1:] for row in regions], (), (), ())
    probabilities = LabelProbabilities(grid, labels, labels, [EMPTY_REGION] * len(labels), (0,) * len(labels))
    upper_limits = [row.high for row in measure_segmented_volumes(probabilities, aligned)]
    assert np.mean(volumes[:, 0] > upper_limits) == approx(0.025, abs=0.008)


def test_segmentation_finds_the_true_labels_and_leaves_out_unusable_atlases():
    target, truth = simulate_subject(0)
    images, labels = list_atlases(6)
    images[1] = 1000 - 300 * images[1]
    images[4] = create_image(np.random.default_rng(0).random(SHAPE, np.float32), (1.5, 1.5))
    labels[5] = create_image(np.array([0, 2, 1], np.uint8)[sitk.GetArrayFromImage(labels[5])], (1.5, 1.5))
    result = regsure.segment_from_atlases(target, images, labels, names=list("abcdef"))
    scores = regsure.overlap([result.labels, truth])
    assert scores.dice > 0.97 and not scores.fuzzy
    for row, expected in zip(result.volumes, scores.labels, strict=True):
        assert row.volume == expected.volumes[0]
        assert 0.7 * row.volume < row.low < expected.volumes[1] < row.high < 1.3 * row.volume
    assert [atlas.used for atlas in result.atlases] == [True] * 4 + [False] * 2
    assert (result.atlases[4].verdict, result.atlases[4].weight, result.atlases[5].agreement) == ("failed", 0, 0)
    assert result.verdict == "ok" and [finding.code for finding in result.findings] == [FindingCode.ATLAS_EXCLUDED]


def test_an_image_of_something_else_fails():
    noise = create_image(np.random.default_rng(0).random(SHAPE, np.float32), (1.5, 1.5))
    result = regsure.segment_from_atlases(noise, *list_atlases(2))
    assert result.verdict == "failed" and result.findings[0].code == FindingCode.NO_USABLE_ATLAS


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [
        ("ok ok", FindingCode.FEW_LABEL_MAPS),
        ("ok check check", FindingCode.ATLASES_DOUBTFUL),
        ("ok ok ok failed failed failed", FindingCode.ATLAS_EXCLUDED),
    ],
)
def test_few_or_doubtful_registrations_need_a_check(verdicts, code):
    verdicts = [Verdict(verdict) for verdict in verdicts.split()]
    findings = check_atlases(verdicts, verdicts, [verdict != "failed" for verdict in verdicts])
    assert [(finding.code, finding.severity) for finding in findings] == [(code, "check")]


def test_a_label_at_the_image_border_is_reported_and_arrays_take_their_image_geometry():
    images, labels = list_atlases(1)
    result = regsure.segment_from_atlases(images[0][:55], images, [sitk.GetArrayFromImage(labels[0])])
    assert regsure.overlap([result.labels, labels[0][:55]]).dice > 0.98
    assert result.findings[-1].code == FindingCode.LABEL_TRUNCATED and result.findings[-1].message.endswith(": 2.")


def test_the_command_writes_a_result_that_loads_whole(tmp_path):
    paths = [[tmp_path / f"{kind}{seed}.nrrd" for seed in range(4)] for kind in ("image", "labels")]
    for seed in range(4):
        for content, kind_paths in zip(simulate_subject(seed), paths, strict=True):
            sitk.WriteImage(content, kind_paths[seed])
    (colour_table := tmp_path / "names.csv").write_text("1,<b>core\n2,rim\n")
    arguments = [paths[0][0], "--atlas-images", *paths[0][1:], "--atlas-labels", *paths[1][1:]]
    assert main(list(map(str, ["segment", *arguments, "--colour-table", colour_table, "-o", tmp_path / "out"]))) == 0
    result = pickle.loads(pickle.dumps(regsure.load_result(tmp_path / "out", regsure.AtlasSegmentation)))
    assert regsure.overlap([result.labels, paths[1][0]]).dice > 0.97
    assert [atlas.name for atlas in result.atlases] == ["image1", "image2", "image3"]
    probabilities = sitk.GetArrayFromImage(result.probability("rim"))
    assert result.volumes[1].volume == approx((probabilities > 0.5).sum() * 1.5**2)
    with (tmp_path / "out" / "volumes.csv").open(encoding="utf-8") as stream:
        assert [float(row["volume_mm2"]) for row in csv.DictReader(stream)] == [row.volume for row in result.volumes]
    report = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;core" in report and "<b>core" not in report


def test_unusable_input_is_refused_and_a_run_can_be_cancelled():
    images, labels = list_atlases(2)
    distant_labels = sitk.Image(labels[1])
    distant_labels.SetOrigin((500, 0))
    for atlas_images, atlas_labels, options, message in [
        (images, labels[:1], {}, "2 `atlas_images` and 1 `atlas_labels`"),
        (images[1:], [distant_labels], {}, "labels of the atlas #1 lie outside its image"),
        ([0 * images[0]], labels[:1], {}, "image of the atlas #1 is constant"),
        (images, labels, {"labels": [7]}, "None of the maps has a label"),
    ]:
        with pytest.raises(regsure.InputError, match=message):
            regsure.segment_from_atlases(images[0], atlas_images, atlas_labels, **options)
    with pytest.raises(regsure.Cancelled):
        regsure.segment_from_atlases(images[0], images, labels, progress=lambda fraction, _: fraction < 0.3)
