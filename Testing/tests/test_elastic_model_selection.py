"""The choice of data term and regularisation, the symmetric levels and the discrete search, on whole registrations."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import regsure
from benchmarks.elastic_cases import simulate_sliding_pair
from benchmarks.elastic_terms import build_frame_pair
from elastic_stacks import create_stack, create_texture
from regsure.core.progress import Progress
from regsure.elastic import model_selection, multiresolution
from regsure.elastic.level_solver import DeformationModel
from regsure.elastic.model_selection import compute_noise_factor
from regsure.elastic.multiresolution import ElasticConfig, estimate_field
from regsure.elastic.refinement import Regulariser
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.transforms.displacement_field import compute_vector_lengths
from regsure.transforms.matrices import map_points
from scans import PROBE_POINTS, simulate_head
from warped_pairs import get_pair, map_values


def estimate_vectors(fixed, moving, **options):
    """Register two arrays, and return the solution and the displacement of every voxel."""
    stack = create_stack(fixed)
    solution = estimate_field(stack, create_stack(moving), ElasticConfig(**options), Progress())
    return solution, solution.field.resample_to(stack.grid).vectors[:, 0]


def create_multiscale_texture(shape, seed):
    return (create_texture(shape, seed, 1.5) + create_texture(shape, seed + 100, 4)) / 2


def test_validation_overrules_a_wrong_prediction_of_the_data_term(monkeypatch):
    monkeypatch.setattr(model_selection, "predict_data_term", lambda *_: "correlation")
    pair = get_pair(2)
    moving = map_values(pair.moving, lambda values: np.abs(values - 700) * (values > 100))
    result = regsure.register_elastic(pair.fixed, moving)
    assert result.data_term in ("gradient", "gradient-mi")
    assert pair.compute_score(result.transform) < 0.9


def test_mutual_information_registers_a_non_monotonic_contrast():
    pair = get_pair(2)
    moving = map_values(pair.moving, lambda values: np.interp(values, [0, 200, 500, 800], [0, 900, 200, 550]))
    result = regsure.register_elastic(pair.fixed, moving, data_term="mi", linear="none")
    assert pair.compute_score(result.transform) < 0.5 * pair.compute_score(sitk.AffineTransform(2))


def test_enhancement_that_keeps_the_sign_of_edges_does_not_deform_the_organ():
    pair = build_frame_pair(simulate_perfusion_series("kidney", seed=1), 12, 26)
    assert pair.compute_score(regsure.register_elastic(pair.fixed, pair.moving).transform) < 1.5


def measure_false_motion(fixed, moving, **options):
    return compute_vector_lengths(estimate_vectors(fixed, moving, **options)[1])[30:-30, 30:-30].mean()


def test_aligned_images_with_little_shared_structure_get_the_conservative_model(monkeypatch):
    rows, columns = np.indices((128, 128)) - 63.5
    body = ndimage.gaussian_filter(1.0 * (np.hypot(rows, columns) < 56), 1)
    images = [body * create_texture((128, 128), seed, sigma) for seed, sigma in ((0, 2), (1, 4))]
    false_motion = measure_false_motion(*images)
    assert false_motion < 0.6 * measure_false_motion(*images, model=DeformationModel("gradient"))
    monkeypatch.setattr(multiresolution, "_compute_shrinkage", lambda *_: 1.0)
    assert false_motion < 0.95 * measure_false_motion(*images)


@pytest.mark.parametrize(("correlation", "is_conservative"), [(0.8, True), (0.88, False)])
def test_a_high_intensity_correlation_overrules_weak_edge_evidence(monkeypatch, correlation, is_conservative):
    monkeypatch.setattr(model_selection, "_correlate_pilot", lambda *_: correlation)
    monkeypatch.setattr(model_selection, "_is_weak_evidence", lambda *_: True)
    image = create_multiscale_texture((72, 72), 0)
    assert estimate_vectors(image, np.roll(image, 2, 0))[0].model.is_conservative == is_conservative


def simulate_late_echo(seed):
    """Return a smoothly warped texture, a noisy copy of the original without its darker half, and the true vectors."""
    image = create_multiscale_texture((128, 128), seed)
    vectors = 12 * (np.stack([create_texture(image.shape, seed + axis, 14) for axis in (2, 3)]) - 0.5)
    fixed = ndimage.map_coordinates(image, np.indices(image.shape) + vectors, mode="nearest")
    return fixed, image.clip(0.5) + np.random.default_rng(seed).normal(0, 0.02, image.shape), vectors


def test_lost_tissue_gets_the_curvature_regulariser_and_a_lower_error():
    fixed, moving, expected = simulate_late_echo(3)
    solution, vectors = estimate_vectors(fixed, moving)
    assert solution.model.regulariser == Regulariser.CURVATURE
    for data_term in ("correlation", "gradient-mi"):
        robust_vectors = estimate_vectors(fixed, moving, model=DeformationModel(data_term))[1]
        errors = [compute_vector_lengths(field - expected).mean() for field in (vectors, robust_vectors)]
        assert errors[0] < 0.8 * errors[1]


def test_sliding_between_unlike_contrasts_keeps_the_robust_regulariser():
    pair = simulate_sliding_pair(sitk.GetImageFromArray(create_multiscale_texture((128, 128), 0)), 8, 1, 0, 0.01)
    result = regsure.register_elastic(pair.fixed, -pair.moving)
    assert result.solution.model.regulariser == Regulariser.ROBUST
    assert pair.compute_score(result.transform) < 0.2


def test_a_small_pair_is_validated_if_correlation_does_not_align_its_edges(monkeypatch):
    fixed, moving, _ = (array[..., 40:96, 40:96] for array in simulate_late_echo(1))
    monkeypatch.setattr(model_selection, "predict_data_term", lambda *_: "correlation")
    monkeypatch.setattr(model_selection, "SMALL_CONCLUSIVE_CORRELATION", 0.0)
    moving = np.abs(moving - 0.56)
    assert estimate_vectors(fixed, moving)[0].data_term != "correlation"
    monkeypatch.setattr(model_selection, "_aligns_edges", lambda *_: True)
    assert estimate_vectors(fixed, moving)[0].data_term == "correlation"


def test_heavy_noise_does_not_become_deformation():
    rng, image = np.random.default_rng(0), create_multiscale_texture((128, 128), 0)
    images = [image + rng.normal(0, 0.3, image.shape) for _ in range(2)]
    assert measure_false_motion(*images) < 0.7 * measure_false_motion(*images, model=DeformationModel("correlation"))


def test_the_noise_factor_rises_only_for_a_noisy_stack():
    image = ndimage.gaussian_filter(1.0 * (create_texture((96, 96), sigma=8) > 0.5), 0.7)
    noise = np.random.default_rng(0).normal(size=image.shape)
    assert compute_noise_factor(create_stack(image + 0.01 * noise)) == 1
    assert compute_noise_factor(create_stack(image + 0.3 * noise)) > 4


@pytest.mark.parametrize("use_discrete_search", [True, False])
def test_only_the_discrete_search_follows_an_object_across_its_background(use_discrete_search):
    rows, columns = np.indices((96, 96))
    background, texture = create_texture((96, 96), 0), create_texture((96, 96), 5)
    is_object = np.hypot(rows - 44, columns - 48) < 15
    fixed = np.where(is_object, texture, background)
    moving = np.where(np.roll(is_object, 10, 0), np.roll(texture, 10, 0), background)
    _, vectors = estimate_vectors(
        fixed, moving, model=DeformationModel("correlation"), use_discrete_search=use_discrete_search
    )
    assert (np.abs(vectors[0, 40:48, 44:52] - 10).mean() < 1) == use_discrete_search


def test_the_two_directions_agree_better_with_symmetric_levels():
    def compute_inconsistency(seed, is_symmetric):
        shared = create_multiscale_texture((96, 96), seed)
        shift = 20 * (np.stack([create_texture((96, 96), seed + axis, 10) for axis in (2, 3)]) - 0.5)
        warped = ndimage.map_coordinates(shared, np.indices(shared.shape) + shift, mode="nearest")
        images = [
            image + 0.6 * create_multiscale_texture((96, 96), seed + 7 + index)
            for index, image in enumerate((warped, shared))
        ]
        forward, reverse = (
            estimate_vectors(*ordered, model=DeformationModel("correlation"), is_symmetric=is_symmetric)[0].field
            for ordered in (images, images[::-1])
        )
        return compute_vector_lengths(reverse.compose_with(forward.vectors).vectors).mean()

    ratios = [compute_inconsistency(seed, True) / compute_inconsistency(seed, False) for seed in range(3)]
    assert np.mean(ratios) < 0.8


def test_a_well_explained_pair_gets_a_smoother_finest_level():
    rng, image = np.random.default_rng(0), create_texture((96, 96), sigma=2.5)
    images = [image + rng.normal(0, 0.03, image.shape) for _ in range(2)]
    selected, unstiffened = (
        estimate_vectors(*images, model=model)[0].field.compute_jacobian_determinant()
        for model in (None, DeformationModel("correlation"))
    )
    assert selected.std() < 0.7 * unstiffened.std()


def test_the_noise_factor_keeps_a_group_from_fitting_noise(monkeypatch):
    head, generator = sitk.GetArrayFromImage(simulate_head(2)), np.random.default_rng(0)
    images = [head + generator.normal(0, 0.45, head.shape) for _ in range(3)]
    points = 56 + PROBE_POINTS[2] / 2

    def measure_false_motion():
        transforms = regsure.register_group(images).transforms
        return np.mean([np.abs(map_points(transform, points) - points) for transform in transforms])

    false_motion = measure_false_motion()
    monkeypatch.setattr("regsure.group.template_optimiser.compute_noise_factor", lambda stack: 1.0)
    assert false_motion < 0.95 * measure_false_motion()
