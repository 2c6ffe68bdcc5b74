"""``fuse_labels`` against SimpleITK's filters and against raters of known performance."""

import numpy as np
import pytest
import SimpleITK as sitk
from pytest import approx

import regsure
from label_cases import create_cube, create_image, draw_label_patches, draw_memberships
from regsure import FindingCode
from regsure.files.segments import set_segment_metadata
from regsure.labels import staple

UNDECIDED = 99


def simulate_raters(truth, error_rates, seed=0):
    """Return copies of ``truth`` in which a fraction of the voxels has a uniformly random class."""
    rng = np.random.default_rng(seed)
    return [
        np.where(rng.random(truth.shape) < rate, rng.integers(0, truth.max() + 1, truth.shape), truth).astype(np.uint8)
        for rate in error_rates
    ]


def get_codes(result):
    return {finding.code for finding in result.findings}


@pytest.mark.parametrize("shape", [(9, 14, 12), (30, 25)])
@pytest.mark.parametrize("map_count", [3, 4])
def test_vote_equals_simpleitk_wherever_that_decides(shape, map_count):
    arrays = simulate_raters(draw_label_patches(1, shape), [0.4] * map_count)
    expected = sitk.GetArrayFromImage(sitk.LabelVoting([create_image(array) for array in arrays], UNDECIDED))
    result = regsure.fuse_labels(arrays)
    actual, is_decided = sitk.GetArrayFromImage(result.labels), expected != UNDECIDED
    assert (actual == expected)[is_decided].all() and not is_decided.all()
    vote_counts = np.sum(np.equal.outer(range(4), arrays), axis=1)
    assert (np.take_along_axis(vote_counts, actual[None], 0) == vote_counts.max(axis=0)).all()
    assert sitk.GetArrayFromImage(result.probability(2)) == approx(vote_counts[2] / map_count)
    assert sitk.GetArrayFromImage(result.uncertainty) == approx(1 - vote_counts.max(axis=0) / map_count, abs=1e-6)


def test_a_tie_goes_to_the_label_of_the_neighbourhood():
    inner, outer = np.zeros((2, 40, 40), np.uint8)
    inner[:, 12:28], outer[:, 10:30] = 1, 1
    (row,) = regsure.fuse_labels([inner, outer]).volumes
    assert sitk.GetArrayFromImage(regsure.fuse_labels([inner, outer]).labels)[20].sum() == 18
    assert (row.low, row.high) == (16 * 40, 20 * 40)


def test_fuzzy_maps_vote_with_their_memberships():
    arrays = [draw_memberships(seed)[0] for seed in range(3)]
    result = regsure.fuse_labels(arrays)
    assert sitk.GetArrayFromImage(result.probability(1)) == approx(np.mean(arrays, axis=0), abs=1e-6)
    assert (sitk.GetArrayFromImage(result.labels) == (np.mean(arrays, axis=0) > 0.5)).all()


def test_binary_staple_equals_simpleitk():
    arrays = simulate_raters(create_cube(3, 10), [0.05, 0.1, 0.3, 0.5])
    peer = sitk.STAPLEImageFilter()
    expected = sitk.GetArrayFromImage(peer.Execute([create_image(array) for array in arrays]))
    result = regsure.fuse_labels(arrays, method="staple")
    assert sitk.GetArrayFromImage(result.probability(1)) == approx(expected, abs=1e-3)
    assert result.sensitivity[0] == approx(peer.GetSensitivity(), abs=1e-4)
    assert result.specificity[0] == approx(peer.GetSpecificity(), abs=1e-4)


def test_multi_label_staple_equals_simpleitk():
    arrays = simulate_raters(draw_label_patches(1, (12, 20, 20)), [0.1, 0.2, 0.3, 0.5, 0.6])
    expected = sitk.GetArrayFromImage(sitk.MultiLabelSTAPLE([create_image(array) for array in arrays], UNDECIDED))
    actual = sitk.GetArrayFromImage(regsure.fuse_labels(arrays, method="staple").labels)
    assert np.mean(actual == expected) > 0.999


@pytest.mark.parametrize("max_dense_count", [staple.MAX_DENSE_HYPOTHESIS_COUNT, 0])
def test_staple_recovers_performance_and_beats_a_vote_of_mostly_poor_raters(max_dense_count, monkeypatch):
    monkeypatch.setattr(staple, "MAX_DENSE_HYPOTHESIS_COUNT", max_dense_count)
    truth, error_rates = draw_label_patches(1, (12, 20, 20)), np.array([0.05, 0.05, 0.6, 0.6, 0.6])
    vote, result = (regsure.fuse_labels(simulate_raters(truth, error_rates), method) for method in ("vote", "staple"))
    vote_error, staple_error = (np.mean(sitk.GetArrayFromImage(item.labels) != truth) for item in (vote, result))
    assert staple_error < 0.5 * vote_error
    assert result.sensitivity.mean(axis=0) == approx(1 - 0.75 * error_rates, abs=0.03)


def test_staple_takes_the_most_probable_label_of_fuzzy_maps():
    arrays = simulate_raters(create_cube(3, 10), [0.1, 0.2, 0.3])
    crisp, fuzzy = (regsure.fuse_labels(maps, "staple") for maps in (arrays, [0.1 + 0.8 * item for item in arrays]))
    assert fuzzy.sensitivity == approx(crisp.sensitivity)


@pytest.mark.parametrize("method", ["vote", "staple"])
def test_nested_segments_keep_their_names_and_volumes(method):
    segmentations = [
        set_segment_metadata(
            create_image(
                np.stack([create_cube(2 + shift, 10), create_cube(5 + shift, 4)], axis=-1), (1, 1, 2), vector=True
            ),
            [("liver", 0, 1), ("Tumour", 1, 1)],
        )
        for shift in (0, 0, 0, 1)
    ]
    result = regsure.fuse_labels(segmentations, method)
    assert {row.name: row.volume for row in result.volumes} == {"liver": 2000, "Tumour": 128}
    assert (sitk.GetArrayFromImage(result.labels) == create_cube(2, 10) + create_cube(5, 4)).all()
    assert regsure.overlap([result.segmentation, segmentations[0]]).dice == 1
    assert sitk.GetArrayFromImage(result.probability("tumour")).max() == approx(1)
    assert FindingCode.OVERLAPPING_LABELS in get_codes(result)


def test_maps_are_fused_in_physical_space_and_keep_their_label_values():
    label_map = create_image(create_cube(4, value=200).astype(np.int32) * 1000, (0.5, 1, 2), (10, 20, 30))
    shifted = sitk.Image(label_map)
    shifted.SetOrigin((60, 20, 30))
    transforms = [None, None, sitk.TranslationTransform(3, (50, 0, 0))]
    result = regsure.fuse_labels([label_map[2:, 1:, 3:], label_map, shifted], transforms=transforms)
    assert regsure.overlap([result.labels, label_map]).dice == 1
    assert (result.verdict, result.volumes[0].value, result.volumes[0].volume) == ("ok", 200_000, 216)


@pytest.mark.parametrize(
    ("starts", "method", "verdict", "code"),
    [
        ([(0, 0, 0), (0, 0, 7), (0, 0, 14)], "vote", "failed", FindingCode.EMPTY_FUSED_LABEL),
        ([(0, 0, 0), (0, 0, 5), (0, 0, 10)], "vote", "failed", FindingCode.LOW_LABEL_AGREEMENT),
        ([(0, 0, 0), (0, 0, 3), (0, 0, 6)], "vote", "check", FindingCode.LOW_LABEL_AGREEMENT),
        ([0, 0, 0, 0, 0, 8], "vote", "check", FindingCode.OUTLIER_LABEL_MAP),
        ([(0, 0, 0), (0, 0, 1)], "staple", "check", FindingCode.FEW_LABEL_MAPS),
    ],
)
def test_an_unreliable_consensus_is_not_ok(starts, method, verdict, code):
    result = regsure.fuse_labels([create_cube(start) for start in starts], method)
    assert result.verdict == verdict and code in get_codes(result)


def test_staple_reports_non_convergence_and_refuses_too_many_labels(monkeypatch):
    arrays = simulate_raters(create_cube(3, 10), [0.1, 0.2, 0.3])
    monkeypatch.setattr(staple, "MAX_ITERATION_COUNT", 1)
    assert FindingCode.STAPLE_NOT_CONVERGED in get_codes(regsure.fuse_labels(arrays, "staple"))
    with pytest.raises(regsure.InputError, match="too much memory for 4,999 labels"):
        regsure.fuse_labels([np.arange(5000).reshape(50, 100)] * 2, "staple", kind="labels")
