"""The generalised overlap against SimpleITK, its own definition, and its properties."""

import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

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
from regsure.core import array_store

VOLUME_WEIGHTINGS = ("volume", "equal", "inverse-volume")
SEEDS = st.integers(0, 10_000)


@pytest.mark.parametrize("shape", [(40, 31), (9, 14, 12), (1, 20, 20), (40, 170, 180)])
def test_a_crisp_pair_equals_simpleitk(shape):
    pair = [create_image(draw_label_patches(seed, shape, 5)) for seed in (1, 2)]
    peer_filter = sitk.LabelOverlapMeasuresImageFilter()
    peer_filter.Execute(*pair)
    result = regsure.overlap(pair, weighting="volume")
    assert (result.tanimoto, result.dice) == approx(
        (peer_filter.GetJaccardCoefficient(), peer_filter.GetDiceCoefficient()), abs=1e-12
    )
    assert get_label_values(result, "dice") == approx(
        {n: peer_filter.GetDiceCoefficient(n) for n in range(1, 6)}, abs=1e-12
    )
    assert result.standard_error is None


@pytest.mark.parametrize("weighting", VOLUME_WEIGHTINGS)
@pytest.mark.parametrize("map_count", [2, 3, 26])
@pytest.mark.parametrize("kind", ["crisp", "float64", "float32"])
def test_a_group_equals_the_sum_over_pairs(weighting, map_count, kind):
    if kind == "crisp":
        label_maps = [draw_label_patches(seed) for seed in range(map_count)]
        expected = [encode_one_hot(array) for array in label_maps]
    else:
        label_maps = expected = [draw_memberships(seed).astype(kind) for seed in range(map_count)]
    expected_tanimoto, expected_by_label = compute_expected_overlap(expected, weighting)
    for pairwise in (False, True):
        result = regsure.overlap(label_maps, weighting, pairwise=pairwise)
        assert result.tanimoto == approx(expected_tanimoto, abs=1e-12)
        assert list(get_label_values(result).values()) == approx(expected_by_label, abs=1e-12)


def test_regions_on_disk_and_in_several_blocks_give_the_same_sums(monkeypatch):
    label_maps = [draw_memberships(seed, (20, 30, 30), 2) for seed in range(26)]
    monkeypatch.setattr(array_store, "MEMORY_BUDGET_BYTES", 100_000)
    assert regsure.overlap(label_maps).tanimoto == approx(compute_expected_overlap(label_maps)[0], abs=1e-12)


@given(SEEDS, st.integers(2, 5), st.sampled_from([*VOLUME_WEIGHTINGS, "complexity"]), st.booleans())
def test_order_does_not_matter_and_values_stay_in_range(seed, map_count, weighting, is_fuzzy):
    label_maps = [(draw_memberships if is_fuzzy else draw_label_patches)(seed + index) for index in range(map_count)]
    result = regsure.overlap(label_maps, weighting)
    shuffled = regsure.overlap([label_maps[i] for i in np.random.default_rng(seed).permutation(map_count)], weighting)
    assert shuffled.tanimoto == approx(result.tanimoto, abs=1e-12)
    assert (
        min(get_label_values(result).values()) - 1e-12
        <= result.tanimoto
        <= max(get_label_values(result).values()) + 1e-12
    )
    assert 0 <= result.tanimoto <= result.dice <= 1
    assert sum(row.weight * row.tanimoto for row in result.labels) == approx(result.tanimoto)
    assert regsure.overlap([label_maps[0]] * map_count, weighting).tanimoto == approx(1, abs=1e-12)


@given(SEEDS)
def test_a_pair_on_different_grids_is_symmetric(seed):
    rng = np.random.default_rng(seed)
    spacings = [rng.choice([0.8, 1.0, 2.0], 3).tolist() for _ in range(2)]
    pair = [create_image(draw_label_patches(seed + i), spacings[i], rng.normal(size=3).tolist()) for i in range(2)]
    assert regsure.overlap(pair).tanimoto == approx(regsure.overlap(pair[::-1]).tanimoto, abs=1e-12)


@pytest.mark.parametrize("weighting", VOLUME_WEIGHTINGS)
def test_the_standard_error_is_the_jackknife_over_maps(weighting):
    label_maps = [draw_memberships(seed, label_count=4) for seed in range(5)]
    for array in label_maps[1:]:
        array[3] = 0  # a label that leaves with the first map
    jackknife_samples = [compute_expected_overlap(label_maps[:i] + label_maps[i + 1 :], weighting) for i in range(5)]
    result = regsure.overlap(label_maps, weighting)
    assert result.standard_error == approx(
        2 * np.std([expected_tanimoto for expected_tanimoto, _ in jackknife_samples])
    )
    assert result.labels[0].standard_error == approx(2 * np.std([labels[0] for _, labels in jackknife_samples]))
    assert result.labels[3].standard_error is None


def test_complexity_weighs_by_the_images_gradient_or_else_by_the_outline():
    first, second = np.zeros((2, 20, 40), np.uint8)
    first[5:15, 2:12] = second[5:15, 2:12] = 1
    first[5:15, 24:34] = second[5:15, 29:39] = 2
    x = np.arange(40.0)
    ramps = np.tile(np.where(x < 20, x, 3 * x - 40), (20, 1))
    result = regsure.overlap([first, second], "complexity", images=[ramps, 7 * ramps])
    assert result.tanimoto == approx((100 + 3 * 50) / (100 + 3 * 150), rel=1e-5)
    assert regsure.overlap([first, second], "complexity", images=ramps).tanimoto == approx(result.tanimoto)
    first[18], second[18] = 3, 3
    line, square = (regsure.overlap([first, second], "complexity").labels[index] for index in (2, 0))
    assert line.weight / line.volumes[0] > 2 * square.weight / square.volumes[0]


def test_a_label_in_one_map_counts_as_zero_and_one_in_no_map_is_listed():
    result = regsure.overlap([create_cube(0) + create_cube(8, value=2), create_cube(0)], labels=[1, 2, 9])
    assert get_label_values(result) == {1: 1, 2: 0}
    assert result.tanimoto == approx(1 / 3)
    assert result.absent == ("9",)
    assert regsure.overlap([create_cube(0), 0 * create_cube(0)]).tanimoto == 0
    with pytest.raises(regsure.InputError, match="None of the maps has a label"):
        regsure.overlap([0 * create_cube(0)] * 2)


def test_the_background_counts_only_when_asked_and_a_mask_limits_everything():
    pair, mask = [draw_label_patches(1), draw_label_patches(2)], draw_label_patches(3) > 1
    result = regsure.overlap(pair, include_background=True, mask=mask)
    thick_images = [create_image(array, (1, 1, 4)) for array in pair]
    cropped = regsure.overlap([thick_images[0], thick_images[1][:, :, 1:]], include_background=True)
    assert sum(row.volumes[0] for row in cropped.labels) == 4 * pair[0].size
    expected = [np.stack([(array == label) & mask for label in range(4)]) for array in pair]
    assert get_label_values(result) == approx(dict(enumerate(compute_expected_overlap(expected)[1])))


@pytest.mark.parametrize("is_fuzzy", [False, True])
def test_the_pairwise_matrix_holds_each_pairs_own_overlap(is_fuzzy):
    label_maps = [(draw_memberships if is_fuzzy else draw_label_patches)(seed) for seed in range(4)]
    matrix = regsure.overlap(label_maps, pairwise=True).pairwise
    for a, b in itertools.product(range(4), repeat=2):
        assert matrix[a, b] == approx(regsure.overlap([label_maps[a], label_maps[b]]).tanimoto)


def test_an_outlier_is_named_and_similar_maps_are_not():
    label_maps = [create_cube((2, 2, 2 + shift), 10) for shift in (0, 1, 0, 1, 0, 7)]
    result = regsure.overlap(label_maps, "volume", names=list("abcdef"))
    assert result.outliers == ("f",)
    assert result.maps[5].tanimoto == approx((3 * 3 + 2 * 4) / (3 * 17 + 2 * 16))
    assert regsure.overlap(label_maps[:5]).outliers == ()


def test_disagreement_is_the_fraction_of_pairs_that_differ():
    label_maps = [draw_label_patches(seed) for seed in range(4)]
    actual = sitk.GetArrayFromImage(regsure.overlap(label_maps, disagreement=True).disagreement)
    assert actual == approx(np.mean([a != b for a, b in itertools.combinations(label_maps, 2)], axis=0), abs=1e-6)
    fuzzy_maps = [draw_memberships(seed)[0] for seed in range(3)]
    actual = sitk.GetArrayFromImage(regsure.overlap(fuzzy_maps, disagreement=True).disagreement)
    assert actual == approx(np.mean([abs(a - b) for a, b in itertools.combinations(fuzzy_maps, 2)], axis=0), abs=1e-6)


def test_progress_rises_to_one_and_can_cancel():
    fractions, label_maps = [], [draw_label_patches(1), draw_label_patches(2)]
    regsure.overlap(
        label_maps,
        distances=True,
        tolerance=1,
        disagreement=True,
        progress=lambda fraction, _: fractions.append(fraction),
    )
    assert fractions == sorted(fractions) and fractions[-1] == 1
    with pytest.raises(regsure.Cancelled):
        regsure.overlap(label_maps, progress=lambda fraction, _: fraction < 0.5)


@pytest.mark.parametrize(
    ("map_count", "options", "message"),
    [
        (1, {}, "needs 2 to"),
        (2, {"weighting": "size"}, "`weighting` is 'size'"),
        (3, {"distances": True}, "for two maps"),
        (2, {"tolerance": float("nan")}, "`tolerance` is nan"),
        (4, {"transforms": [None]}, "1 transforms for 4"),
        (2, {"transforms": [sitk.Euler2DTransform()]}, "is 2D but"),
        (2, {"mask": 0 * create_cube(0)}, "mask is empty"),
    ],
)
def test_unusable_options_are_refused_by_name(map_count, options, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.overlap([create_cube(0)] * map_count, **options)
