"""``register_elastic``."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import numpy as np

from ..confidence.field_assessment import assess_field, check_unconstrained_pose
from ..confidence.transform_assessment import check_landmark_errors
from ..confidence.verdict_rules import collect_findings, report_static_content
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..core.verdict import Finding
from ..elastic.initialisation import LINEAR_MODELS
from ..elastic.level_solver import DATA_TERMS
from ..elastic.multiresolution import ElasticConfig
from ..elastic.pipeline import PairConstraints, register_volumes
from ..elastic.warped_level import WarpedLevel
from ..files.image_files import ImageSource
from ..files.point_files import PointSource
from ..files.transforms.reading import TransformSource, read_transform
from ..images.volume import resample_mask
from ..linear.image_pair import build_coarse_pair
from ..linear.landmarks import can_determine_pose, fit_landmark_pose
from ..linear.static_content import exclude_annotations
from ..results.elastic import ElasticResult
from ..results.transform_estimate import DEFAULT_LEVEL
from ..transforms.matrices import map_points
from .inputs import LoadedPair, PairedPoints, load_pair, read_mask, read_paired_points, resolve_initial_matrix
from .options import Option, validate_options
from .pair_references import PairedLabels, PairReferences
from .shared_options import ConfidenceLevel, Interpolation, Smoothness


@validate_options
def register_elastic(
    fixed: ImageSource,
    moving: ImageSource,
    *,
    data_term: Annotated[str | None, Option(choices=DATA_TERMS)] = None,
    smoothness: Smoothness = 1.0,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
    initial: Annotated[TransformSource | None, Option(many=False)] = None,
    linear: Annotated[str, Option(choices=LINEAR_MODELS)] = "auto",
    landmarks: PairedPoints | None = None,
    rigid_mask: ImageSource | None = None,
    test_landmarks: PairedPoints | None = None,
    labels: PairedLabels | None = None,
    targets: PointSource | None = None,
    level: ConfidenceLevel = DEFAULT_LEVEL,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    progress: ProgressCallback | None = None,
) -> ElasticResult:
    """Align two images deformably, after a linear stage, with an error radius and a verdict.

    Parameters
    ----------
    fixed : image, array or path
        The 2D or 3D image that stays in place: any ITK format, or a DICOM directory.
    moving : image, array or path
        The image that is deformed to match it.
    data_term : str, optional
        The similarity metric; by default it is selected from the images.
    smoothness : float
        The weight of the regularisation; a larger one gives a smoother field.
    fixed_mask, moving_mask : image, array or path, optional
        Compare only the voxels where this mask is non-zero. It may be on any grid.
    initial : SimpleITK.Transform or path, optional
        A transform from fixed to moving points to start from. A non-linear one replaces the linear stage.
    linear : str
        The model of the linear stage. ``auto`` is affine if that fits clearly better than rigid, and ``none`` keeps
        the pose of the headers or of ``initial``.
    landmarks : (points, points), optional
        Corresponding points that the transform must map onto each other. Each has shape (n, d) in LPS mm, or is a
        point file. Without ``initial``, they also give the starting pose if they determine one.
    rigid_mask : image, array or path, optional
        Regions of the fixed image, such as bones or a tumour, each of which moves rigidly. It may be on any grid.
    test_landmarks : (points, points), optional
        Corresponding points at which to measure the TRE, without influence on the transform.
    labels : (image or None, image), optional
        Label maps whose overlap is measured. The moving one is also resampled to the fixed grid.
    targets : points or path, optional
        Fixed points at which to report the error radius. They have shape (n, d), in LPS mm.
    level : float
        The confidence level of the reported radii.
    interpolation : str, optional
        How the warped image is resampled; by default ``nearest`` for a label map and otherwise ``linear``.
    transform_only : bool
        Save no image volumes.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    ElasticResult
        A transform without folds from fixed to moving points, its error model and the findings.

    Examples
    --------
    >>> result = regsure.register_elastic("fixed.nii.gz", "moving.nii.gz")
    >>> result.transform.IsLinear()
    False
    """
    progress_range = Progress(progress)
    progress_range(0, "Reading the images")
    pair = load_pair(fixed, moving, fixed_mask, moving_mask)
    grid = pair.fixed.grid
    output_config = pair.build_output_config(targets, level, interpolation, transform_only)
    references = PairReferences.load(pair, test_landmarks, labels)
    constraints = _read_constraints(pair, linear, initial, landmarks, rigid_mask)
    unannotated_volumes = exclude_annotations(pair.fixed, pair.moving)
    volumes = unannotated_volumes or (pair.fixed, pair.moving)
    coarse_pair, config = build_coarse_pair(*volumes), ElasticConfig(data_term, smoothness)
    deformation, solution = register_volumes(
        *volumes, config, constraints, progress_range.create_subrange(0.02, 0.75), coarse_pair
    )
    assessment = assess_field(
        WarpedLevel.from_stacks(*solution.finest, solution.field, solution.half_level),
        deformation.domain,
        matrix=deformation.matrix,
        model=solution.model,
        reverse_field=solution.reverse_field,
        voxel_size=pair.voxel_size,
        coarse_pair=coarse_pair,
        progress=progress_range.create_subrange(0.75, 1),
    )
    transform = deformation.build_transform()
    findings: list[Finding | None] = [*assessment.findings]
    error_model = assessment.error_model
    if initial is not None or linear == "none":
        finding, error_model = check_unconstrained_pose(coarse_pair, transform, deformation.matrix, error_model)
        findings.append(finding)
    if unannotated_volumes is not None:
        findings.append(report_static_content("annotation"))
    if constraints.landmarks is not None:
        fixed_points, moving_points = constraints.landmarks
        errors = np.linalg.norm(map_points(transform, fixed_points.T).T - moving_points, axis=1)
        findings.append(check_landmark_errors(fixed_points, errors, pair.voxel_size))
    result = ElasticResult(
        transform=transform,
        load_inverse=deformation.build_inverse_transform,
        fixed_grid=grid,
        error_model=error_model,
        findings=collect_findings(findings),
        output_config=output_config,
        linear_matrix=deformation.matrix,
        data_term=solution.data_term,
        smoothness=smoothness,
        match=assessment.scores,
        missing=(int(pair.fixed.missing_voxel_count), int(pair.moving.missing_voxel_count)),
        deformation=deformation,
        solution=replace(solution, half_level=None),  # Its features take several times the memory of an image.
    )
    result = references.score_result(result)
    progress_range(1, "Registered")
    return result


def _read_constraints(
    pair: LoadedPair,
    linear: str,
    initial: TransformSource | None,
    landmarks: PairedPoints | None,
    rigid_mask: ImageSource | None,
) -> PairConstraints:
    grid = pair.fixed.grid
    points = None if landmarks is None else _read_landmarks(landmarks, pair)
    transform = (
        None if initial is None else read_transform(initial, "initial transform", fixed=grid, moving=pair.moving.grid)
    )
    matrix = None
    if transform is not None and transform.GetDimension() != grid.dimension:
        raise InputError(
            f"`initial` is a {transform.GetDimension()}D transform, but the images are {grid.dimension}D. "
            "Give a transform of their dimension."
        )
    if transform is not None and transform.IsLinear():
        matrix = resolve_initial_matrix(transform, None, pair, "rigid" if linear == "rigid" else "affine")
        transform = None
    elif transform is not None and linear in ("affine", "rigid"):
        raise InputError(
            f"`linear` is {linear!r}, but `initial` is not linear and replaces the linear stage. Leave `linear` out."
        )
    elif transform is None and points is not None and linear != "none" and can_determine_pose(*points):
        matrix = fit_landmark_pose(*points)
    mask = None
    if rigid_mask is not None:
        mask = resample_mask(grid, read_mask(rigid_mask, pair.images.fixed, "rigid mask"), "rigid regions")
    return PairConstraints(
        linear_model=linear, initial_matrix=matrix, initial_transform=transform, landmarks=points, rigid_mask=mask
    )


def _read_landmarks(landmarks: PairedPoints, pair: LoadedPair) -> tuple[np.ndarray, np.ndarray]:
    fixed_points, moving_points = read_paired_points(landmarks, "landmarks", pair)
    points = fixed_points.positions, moving_points.positions
    if len(points[0]) == 0:
        raise InputError("`landmarks` holds no points. Give at least one pair, or leave it out.")
    for name, positions, grid in zip(("fixed", "moving"), points, (pair.fixed.grid, pair.moving.grid), strict=True):
        outside_indices = np.flatnonzero(~grid.contains(grid.compute_indices(positions.T), -1.0))
        if outside_indices.size:
            index = outside_indices[0]
            raise InputError(
                f"The {name} landmark {index + 1}, at {positions[index].round(1).tolist()} mm, lies outside the {name} "
                "image. Check that the points are in LPS mm and that the two sets are not exchanged."
            )
    return points
