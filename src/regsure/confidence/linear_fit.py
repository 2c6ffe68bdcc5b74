"""A linear registration from two volumes to its verdict, for volumes, slabs and single slices."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.progress import NULL_PROGRESS, Progress
from ..core.verdict import Finding, Verdict, combine_verdicts
from ..images.grid import Grid
from ..images.volume import Volume
from ..linear.alignment import Alignment, align_pair
from ..linear.image_pair import ImagePair, LinearConfig, is_thin
from ..linear.planes import compute_plane_frames, project_to_2d
from ..linear.static_content import exclude_annotations, exclude_equipment
from ..metrics.similarity import convert_cost_to_value
from ..transforms.matrices import build_linear_transform
from . import verdict_rules
from .intensity_residual import IntensityResidual, describe_residual
from .linear_error import LinearErrorModel
from .pose_assessment import assess_pose
from .pose_estimate import estimate_pose
from .residual_motion import NonRigidMotion

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnostics:
    """Measurements of a linear registration.

    Attributes
    ----------
    metric : str
        The metric that was requested or chosen.
    metric_value : float or None
        Its conventional value at its own optimum, or ``None`` without overlap.
    final_metric : str
        The metric of which the transform is the optimum.
    spacing : float
        Of the last pyramid level, in mm.
    edge_agreement : float
        The highest correlation of gradient orientations at any level: 1 is perfect and 0 is chance.
    overlap : float
        Fraction of the smaller image's anatomy that was compared.
    missing : (int, int)
        Number of voxels without data in the fixed and in the moving image.
    residual : IntensityResidual or None
    """

    metric: str
    metric_value: float | None
    final_metric: str
    spacing: float
    edge_agreement: float
    overlap: float
    missing: tuple[int, int]
    residual: IntensityResidual | None


@dataclass(frozen=True, eq=False)
class LinearFit:
    """The ``matrix`` from fixed to moving points, with its ``error_model``, ``findings`` and ``diagnostics``."""

    matrix: np.ndarray
    error_model: LinearErrorModel
    findings: tuple[Finding, ...]
    diagnostics: Diagnostics

    @property
    def verdict(self) -> Verdict:
        """The worst severity among the findings."""
        return combine_verdicts(self.findings)


@dataclass(frozen=True, eq=False)
class LinearFitConfig:
    """The options of ``fit_linear``.

    Attributes
    ----------
    linear : LinearConfig
    metric : str, optional
        A key of ``METRICS``. By default it is chosen from the images.
    initial : ndarray, shape (d + 1, d + 1), optional
        The starting pose, which replaces the global search.
    debias : bool
        Whether local correlation may give the final pose.
    """

    linear: LinearConfig = field(default_factory=LinearConfig)
    metric: str | None = None
    initial: np.ndarray | None = None
    debias: bool = True


@dataclass(frozen=True, eq=False)
class _Solution:
    """A fit that lacks the findings which depend on the caller's coordinates. See ``PoseAssessment``."""

    fit: LinearFit
    non_rigid_motion: NonRigidMotion | None

    def map_motion(self, matrix: np.ndarray) -> NonRigidMotion | None:
        """Return ``non_rigid_motion`` with its position mapped by ``matrix``."""
        motion = self.non_rigid_motion
        return motion and replace(motion, position=(matrix @ [*motion.position, 1])[:-1])


def fit_linear(fixed: Volume, moving: Volume, config: LinearFitConfig, progress: Progress = NULL_PROGRESS) -> LinearFit:
    """Register two volumes of the same dimension, and estimate the error and the verdict of the result."""
    if not is_thin(moving.grid):
        solution = _solve(fixed, moving, config, progress)
    elif is_thin(fixed.grid):
        solution = _solve_in_plane(fixed, moving, config, progress)
    else:
        solution = _solve_reversed(fixed, moving, config, progress)
    fit = replace(solution.fit, findings=_complete_findings(solution, fixed.grid, config.linear.model))
    logger.info("Verdict %s: %s", fit.verdict, ", ".join(finding.code for finding in fit.findings))
    return fit


def _complete_findings(solution: _Solution, fixed_grid: Grid, model: str) -> tuple[Finding, ...]:
    fit, error_model = solution.fit, solution.fit.error_model
    if fit.verdict is Verdict.FAILED:
        return fit.findings
    transform = build_linear_transform(fit.matrix, fixed_grid.centre, rigid=model == "rigid")
    findings: list[Finding | None] = []
    # For single slices, the half of the parameters that leaves the plane is undetermined as a matter of course.
    expected_count = 0 if error_model.plane_normal is None else transform.GetNumberOfParameters() // 2
    if len(error_model.unconstrained_modes) > expected_count:
        names = error_model.find_undetermined_parameters(transform, fixed_grid)
        findings.append(verdict_rules.check_undetermined_parameters(names))
    findings += fit.findings
    if solution.non_rigid_motion is not None:
        findings.append(verdict_rules.report_non_rigid_motion(solution.non_rigid_motion))
    if combine_verdicts(verdict_rules.collect_findings(findings)) is Verdict.OK:
        findings.insert(0, verdict_rules.report_clear_match(fit.diagnostics.edge_agreement, fit.diagnostics.overlap))
    if error_model.plane_normal is not None:
        findings.append(verdict_rules.report_single_slices())
    return verdict_rules.collect_findings(findings)


def _solve(fixed: Volume, moving: Volume, config: LinearFitConfig, progress: Progress) -> _Solution:
    progress(0, "Building the pyramids")
    alignment, static_findings = _align_anatomy(fixed, moving, config, progress.create_subrange(0.1, 0.55))
    final_pose = estimate_pose(alignment, config.debias, progress.create_subrange(0.55, 0.85))
    matrix = alignment.matrix if final_pose is None else final_pose.estimate.matrix
    progress(0.85, "Assessing the result")
    assessment = assess_pose(alignment, final_pose)
    diagnostics = Diagnostics(
        metric=alignment.metric,
        metric_value=None
        if final_pose is None
        else convert_cost_to_value(alignment.metric, final_pose.cost, fixed.scale),
        final_metric=alignment.metric if final_pose is None else final_pose.final_metric,
        spacing=alignment.spacing,
        edge_agreement=alignment.best_agreement,
        overlap=alignment.agreement.overlap,
        missing=(int(fixed.missing_voxel_count), int(moving.missing_voxel_count)),
        residual=describe_residual(alignment, matrix),
    )
    progress(1, "Assessing the result")
    fit = LinearFit(matrix, assessment.error_model, (*assessment.findings, *static_findings), diagnostics)
    return _Solution(fit, assessment.non_rigid_motion)


def _align_anatomy(
    fixed: Volume, moving: Volume, config: LinearFitConfig, progress: Progress
) -> tuple[Alignment, list[Finding]]:
    """Align the volumes without their static content, and report what was excluded."""
    findings = []
    if (volumes := exclude_annotations(fixed, moving)) is not None:
        fixed, moving = volumes
        findings.append(verdict_rules.report_static_content("annotation"))
    pair = ImagePair.from_volumes(fixed, moving, config.linear)
    alignment = align_pair(pair, config.metric, config.initial, progress.create_subrange(0, 0.8))
    if (body_alignment := exclude_equipment(alignment, progress.create_subrange(0.8, 1))) is not None:
        alignment = body_alignment
        findings.append(verdict_rules.report_static_content("equipment"))
    return alignment, findings


def _solve_reversed(fixed: Volume, moving: Volume, config: LinearFitConfig, progress: Progress) -> _Solution:
    """Swap the images, because the samples must lie within the thin one."""
    prior = config.linear.prior
    reversed_config = replace(
        config,
        linear=replace(config.linear, prior=None if prior is None else prior.T),
        initial=None if config.initial is None else np.linalg.inv(config.initial),
    )
    solution = _solve(moving, fixed, reversed_config, progress)
    fit = solution.fit
    reversed_fit = replace(
        fit,
        matrix=np.linalg.inv(fit.matrix),
        error_model=fit.error_model.invert(fit.matrix),
        diagnostics=replace(fit.diagnostics, missing=fit.diagnostics.missing[::-1]),
    )
    return _Solution(reversed_fit, solution.map_motion(fit.matrix))


def _solve_in_plane(fixed: Volume, moving: Volume, config: LinearFitConfig, progress: Progress) -> _Solution:
    """Register two slices or thin slabs as 2D images, with their middle planes superimposed."""
    fixed_frame, moving_frame = frames = compute_plane_frames(fixed.grid, moving.grid, config.initial)
    if config.initial is not None:
        plane_initial = np.linalg.inv(moving_frame) @ config.initial @ fixed_frame
        config = replace(config, initial=plane_initial[np.ix_([0, 1, 3], [0, 1, 3])])
    solution = _solve(project_to_2d(fixed, fixed_frame), project_to_2d(moving, moving_frame), config, progress)
    fit = solution.fit
    is_single = min(fixed.grid.shape) == min(moving.grid.shape) == 1
    matrix, error_model = fit.error_model.embed_in_3d(fit.matrix, frames, fixed.grid, config.linear.model, is_single)
    return _Solution(
        replace(fit, matrix=matrix, error_model=error_model), solution.map_motion(fixed_frame[:, [0, 1, 3]])
    )
