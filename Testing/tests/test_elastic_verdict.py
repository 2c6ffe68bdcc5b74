"""The alignment scores and verdict rules of deformable registration, on fields with known faults."""

import numpy as np
import pytest

import regsure
from elastic_stacks import create_stack, create_texture
from regsure.confidence.field_assessment import assess_field
from regsure.core.verdict import FindingCode
from regsure.elastic.domain import RegistrationDomain
from regsure.elastic.verdict import check_distortion, check_overlap, compute_alignment_scores
from regsure.elastic.warped_level import WarpedLevel
from regsure.transforms.displacement_field import DisplacementField
from regsure.transforms.matrices import build_linear_transform
from scans import PROBE_POINTS, build_pose, compute_point_errors, simulate_head

TEXTURE = create_texture((80, 80), sigma=2)


def compute_scores(fixed, moving, vectors=None):
    vectors = np.zeros((2, *fixed.grid.shape)) if vectors is None else vectors
    field = DisplacementField(vectors[:, None].astype(np.float32), fixed.grid)
    return compute_alignment_scores(WarpedLevel.from_stacks(fixed, moving, field))


def test_the_agreement_is_high_only_under_the_true_field():
    vectors = np.stack([np.full((80, 80), 6.0), np.zeros((80, 80))])
    scores = compute_scores(create_stack(np.roll(TEXTURE, -6, 0)), create_stack(TEXTURE), vectors)
    assert scores.linear < 0.15 < 0.95 < scores.elastic
    assert check_overlap(scores) is None
    assert check_distortion(scores) is None


def test_a_perfect_match_over_a_fifth_of_the_anatomy_is_low_overlap():
    finding = check_overlap(compute_scores(create_stack(TEXTURE), create_stack(TEXTURE, np.indices((80, 80))[0] < 16)))
    assert (finding.code, finding.severity) == (FindingCode.LOW_OVERLAP, "check")
    assert finding.values["overlap_fraction"] == pytest.approx(0.2, abs=0.04)


def test_a_perfect_match_through_a_sixfold_compression_is_an_extreme_volume_change():
    # Displacement along stripes leaves the image unchanged.
    stripes = create_stack(np.tile(TEXTURE[:1], (80, 1)) * (1 + 0.2 * (np.arange(80)[:, None] > 70)))
    rows = np.indices((80, 80))[0]
    vectors = np.stack([np.interp(rows, [0, 30, 60, 79], [0, 5, 60, 79]) - rows, np.zeros((80, 80))])
    finding = check_distortion(compute_scores(stripes, stripes, vectors))
    assert (finding.code, finding.severity) == (FindingCode.EXTREME_VOLUME_CHANGE, "check")
    assert finding.values["distorted_fraction"] == pytest.approx(0.37, abs=0.05)


@pytest.mark.parametrize(("degrees", "is_wrong"), [(180, True), (15, False)])
def test_a_wrong_initial_pose_is_reported_and_covered_by_the_radius(degrees, is_wrong):
    initial = build_linear_transform(build_pose(degrees, [0, 0]))
    result = regsure.register_elastic(simulate_head(2), simulate_head(2, moved=True), initial=initial)
    errors = compute_point_errors(result)
    assert (errors.mean() > 20) == is_wrong
    assert any("distance_mm" in finding.values for finding in result.findings) == is_wrong
    assert (result.verdict == "ok") != is_wrong
    assert np.mean(errors <= result.error_radius(PROBE_POINTS[2].T)) > 0.9


def test_a_registration_reports_low_overlap():
    image = simulate_head(2)
    result = regsure.register_elastic(image, image[:, 50:64], linear="none")
    assert FindingCode.LOW_OVERLAP in [finding.code for finding in result.findings]
    assert result.verdict != "ok"


def test_the_assessment_of_a_field_reports_an_extreme_volume_change():
    stack = create_stack(TEXTURE)
    field = DisplacementField((-0.6 * (np.indices((80, 80)) - 40))[:, None].astype(np.float32), stack.grid)
    assessment = assess_field(
        WarpedLevel.from_stacks(stack, stack, field), RegistrationDomain.from_grid(stack.grid, "fixed image")
    )
    assert FindingCode.EXTREME_VOLUME_CHANGE in [finding.code for finding in assessment.findings]
