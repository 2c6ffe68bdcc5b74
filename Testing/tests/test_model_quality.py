"""Model quality against its definition in plain loops, and on groups whose true registration is known."""

import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

import regsure
from regsure.assessment import pose_normalisation
from regsure.assessment.appearance import AppearanceModel
from regsure.assessment.shuffle import (
    QUANTISATION_LEVELS,
    TileLayout,
    compute_euclidean_distances,
    compute_neighbour_offsets,
    compute_shuffle_distances,
)
from regsure.images.grid import Grid, build_homogeneous_matrix
from shape_groups import perturb_transforms, simulate_group


def create_grid(shape, spacing=1.0):
    return Grid(shape, build_homogeneous_matrix(np.diag(np.broadcast_to(spacing, len(shape)))))


@pytest.mark.parametrize(
    ("shape", "spacing", "radius", "neighbourhood", "count"),
    [
        ((9, 9), 1, 1, "sphere", 1),
        ((9, 9), 1, 1.5, "sphere", 9),
        ((9, 9), 0.3, 2.1, "sphere", 13),
        ((9, 9, 9), 1, 1.5, "sphere", 19),
        ((9, 9, 9), 1, 1.5, "box", 27),
        ((9, 9, 9), 1, 1.5, "slice", 9),
        ((9, 9, 9), (1, 3, 1), 1.5, "sphere", 9),
        ((1, 9, 9), (0.1, 1, 1), 1.5, "box", 9),
    ],
)
def test_neighbourhoods_are_isotropic_in_mm(shape, spacing, radius, neighbourhood, count):
    assert len(compute_neighbour_offsets(create_grid(shape, spacing), radius, neighbourhood)) == count


@given(st.integers(0, 999), st.sampled_from([(17, 12), (6, 9, 8), (33, 32, 31)]), st.sampled_from([1, 1.5, 2.1]))
def test_distances_equal_a_loop_over_pairs_and_offsets(seed, shape, radius):
    rng = np.random.default_rng(seed)
    samples, originals = rng.integers(-16_000, 16_000, (2, 2, *shape), np.int16)
    region = rng.random(shape) < 0.5
    region[2:-2], region[0].flat[0] = False, True  # hollow, so that a large one is cut into tiles
    offsets = compute_neighbour_offsets(create_grid(shape), radius, "sphere")
    tiles = TileLayout.from_mask(region, offsets, None)
    tiled = [images[(slice(None), *tiles.indices)] for images in (samples, originals)]
    shuffle, euclidean = compute_shuffle_distances(*tiled, tiles), compute_euclidean_distances(*tiled, tiles)

    def compute_loop_distance(a, b):
        shifted = [ndimage.shift(b, offset, order=0, mode="nearest") for offset in offsets]
        return np.abs(a.astype(float) - shifted).min(axis=0)[region].mean() / QUANTISATION_LEVELS

    assert shuffle[:, 1, 0] == approx(
        [compute_loop_distance(samples[1], originals[0]), compute_loop_distance(originals[0], samples[1])], abs=1e-12
    )
    assert euclidean[0, 0, 1] == approx(
        np.sqrt(np.mean((samples[0] - 1.0 * originals[1])[region] ** 2)) / QUANTISATION_LEVELS
    )


def test_the_model_is_the_pca_of_warps_and_textures_at_equal_weight():
    rng = np.random.default_rng(0)
    textures, warps = rng.normal(0, 1, (6, 8, 9)).astype("f4"), rng.normal(0, 30, (6, 2, 8, 9)).astype("f4")
    blocks = [array.reshape(6, -1) - array.reshape(6, -1).mean(axis=0) for array in (textures, warps)]
    _, values, vectors = np.linalg.svd(
        np.hstack([block / np.linalg.norm(block) for block in blocks]), full_matrices=False
    )
    model = AppearanceModel.from_examples(textures, warps, create_grid((8, 9)), np.ones((8, 9), bool), np.ones(2), 3)
    assert model.variance_fractions == approx(values[:3] ** 2 / 2, rel=1e-4)
    first = vectors[0, :72] * values[0] * np.linalg.norm(blocks[0]) / 5**0.5
    assert np.abs(model.textures[1].ravel()) == approx(np.abs(first), abs=1e-4)
    assert np.cov(model.draw_coefficients(20_000, 0).T) == approx(np.eye(3), abs=0.04)


def test_scores_equal_their_definition_for_a_model_of_one_known_mode():
    rng = np.random.default_rng(0)
    base, mode = rng.random((2, 20, 20))
    weights = np.array([-1.0, 0.2, 0.3, 0.5])
    images, identities = [base + w * mode for w in weights], [sitk.Transform(2, sitk.sitkIdentity)] * 4
    options = {"mask": np.ones((20, 20)), "normalise": False, "radius": 1, "blur": 0, "samples": 4000}
    result = regsure.model_quality(images, identities, base, **options)
    draws = rng.normal(weights.mean(), weights.std(ddof=1), 200_000)
    nearest = np.abs(draws[:, None] - weights).min(axis=1) * mode.mean()
    assert result.specificity == approx(nearest.mean(), abs=3 * result.specificity_error)
    assert result.specificity_error == approx(nearest.std() / 4000**0.5, rel=0.1)
    assert result.generalisation < 2e-3
    assert [(m.variance_share, m.shape_share) for m in result.modes] == [(approx(1), 0)]


@pytest.mark.parametrize("shape", [(48, 56), (20, 26, 24), (1, 48, 56)])
def test_both_measures_rise_as_a_true_registration_is_perturbed(shape):
    images, transforms, template = simulate_group(shape)
    results = [
        regsure.model_quality(images, perturb_transforms(transforms, template, mm), template, samples=60)
        for mm in (0, 1, 2)
    ]
    for first, second in itertools.pairwise(results):
        assert second.specificity > first.specificity and second.generalisation > first.generalisation


def test_the_model_of_a_true_registration_reproduces_its_images():
    images, transforms, template = simulate_group((48, 56), count=3)
    identities = [sitk.Transform(2, sitk.sitkIdentity)] * 3
    registered, unregistered = (regsure.model_quality(images, t, template, radius=1) for t in (transforms, identities))
    assert registered.generalisation < 0.04 and registered.specificity < 0.8 * unregistered.specificity


def test_grids_poses_and_intensity_scales_do_not_matter_and_runs_repeat():
    images, transforms, template = simulate_group((48, 56))
    baseline = regsure.model_quality(images, transforms, template, samples=50)
    posed_images, posed_transforms = [], []
    for index, (image, transform) in enumerate(zip(images, transforms, strict=True)):
        pose = sitk.Euler2DTransform((0, 0), 0.5 * index, (100.0 * index, -300))
        posed_images.append(image * (index + 1.0) * 50 - 1000)
        posed_images[-1].SetOrigin(pose.TransformPoint(image.GetOrigin()))
        posed_images[-1].SetDirection(pose.GetMatrix())
        posed_transforms.append(sitk.CompositeTransform([pose, transform]))
    result = regsure.model_quality(posed_images, posed_transforms, template, samples=50)
    assert (result.specificity, result.generalisation) == approx(
        (baseline.specificity, baseline.generalisation), rel=2e-3
    )
    assert regsure.model_quality(images, transforms, template, samples=50).specificity == baseline.specificity


def test_blurring_reduces_the_effect_of_sub_voxel_position_on_noisy_images():
    images, _, template = simulate_group((48, 56))
    rng = np.random.default_rng(0)
    images = [image + sitk.GetImageFromArray(rng.normal(0, 0.1, (48, 56))) for image in images]
    identities = [sitk.Transform(2, sitk.sitkIdentity)] * 6
    half_voxel_shifts = [sitk.TranslationTransform(2, (0.5, 0.5))] * 6

    def compute_change(**options):
        on_grid, off_grid = (
            regsure.model_quality(images, t, template, samples=100, **options) for t in (identities, half_voxel_shifts)
        )
        return abs(off_grid.generalisation - on_grid.generalisation)

    assert compute_change() < 0.5 * compute_change(blur=0)


def test_subsampling_and_downsampling_are_reported_as_findings(monkeypatch):
    images, transforms, template = simulate_group((44, 48, 46), count=4)
    all_voxels, subsampled = (
        regsure.model_quality(images, transforms, template, samples=10, voxels=v) for v in (None, 25_000)
    )
    assert subsampled.specificity == approx(all_voxels.specificity, rel=0.25)
    assert subsampled.voxels < 0.7 * all_voxels.voxels
    assert subsampled.findings[-1].code == regsure.FindingCode.MODEL_SUBSAMPLED
    monkeypatch.setattr(pose_normalisation, "MAX_MODEL_VALUE_COUNT", 100_000)
    assert regsure.model_quality(images, transforms, template, samples=10).findings[-1].code == "model_downsampled"


def test_registrations_are_ranked_even_with_templates_of_their_own():
    images, transforms, template = simulate_group((48, 56))
    shifted_template, inverse_shift = sitk.Image(template), sitk.TranslationTransform(2, (-200, 80))
    shifted_template.SetOrigin((200, -80))
    registrations = {
        "poor": perturb_transforms(transforms, template, 2),
        "true": transforms,
        "true elsewhere": [sitk.CompositeTransform([transform, inverse_shift]) for transform in transforms],
    }
    templates = {"poor": template, "true": template, "true elsewhere": shifted_template}
    rows = regsure.rank_registrations(images, registrations, templates, samples=60).rows
    assert [(row.name[:4], row.clearly_worse) for row in rows] == [("true", False), ("true", False), ("poor", True)]
    assert rows[1].quality.specificity == approx(rows[0].quality.specificity, rel=0.05)


def test_identical_images_give_a_model_without_modes(tmp_path):
    template = simulate_group((48, 56))[2]
    result = regsure.model_quality([template] * 3, [sitk.Transform(2, sitk.sitkIdentity)] * 3, template, samples=5)
    assert result.specificity < 1e-4 and result.modes == ()
    assert "no modes" in (result.save(tmp_path / "out") / "report.html").read_text(encoding="utf-8")


def test_unusable_input_is_refused_and_a_run_can_be_cancelled():
    images, transforms, template = simulate_group((48, 56))
    large_shift = sitk.TranslationTransform(2, (500, 0))
    for arguments, options, message in [
        ((images[:1], transforms[:1]), {}, "needs 2 to"),
        ((images, transforms[1:]), {}, "5 transforms for 6 images"),
        ((images, [large_shift, *transforms[1:]]), {}, "image #1 maps the template outside"),
        ((images, [sitk.Transform()] * 6), {}, "is 3D but the template is 2D"),
        (([images[0] * 0, *images[1:]], transforms), {}, "image #1 is constant"),
        ((images, transforms), {"radius": 40}, "`radius` is 40"),
        ((images, transforms), {"samples": 10**9}, "`samples` is"),
    ]:
        with pytest.raises(regsure.InputError, match=message):
            regsure.model_quality(*arguments, template, **options)
    with pytest.raises(regsure.Cancelled):
        regsure.model_quality(images, transforms, template, progress=lambda fraction, _: fraction < 0.4)
