"""``register_rigid`` and ``register_affine``."""

from __future__ import annotations

from typing import Annotated

from ..confidence.linear_fit import LinearFitConfig, fit_linear
from ..core.errors import InputError
from ..core.progress import Progress, ProgressCallback
from ..files.image_files import ImageSource
from ..files.paths import PathLike
from ..files.point_files import PointSource
from ..files.transforms.reading import TransformSource
from ..linear.image_pair import LinearConfig
from ..metrics.similarity import METRICS, PRIOR_METRICS
from ..results.linear import LinearResult
from ..results.prior import Prior, load_prior
from ..results.transform_estimate import DEFAULT_LEVEL
from .inputs import PairedPoints, load_pair, resolve_initial_matrix
from .options import Option, fix_first_argument, validate_options
from .pair_references import PairedLabels, PairReferences
from .shared_options import ConfidenceLevel, Interpolation, Method

type Metric = Annotated[str, Option(choices=("auto", *METRICS))]


def _register_linear(
    model: str,
    /,
    fixed: ImageSource,
    moving: ImageSource,
    *,
    metric: Metric | None = None,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
    initial: Annotated[TransformSource | None, Option(many=False)] = None,
    landmarks: PairedPoints | None = None,
    prior: Prior | PathLike | None = None,
    method: Method = "esm",
    debias: bool = True,
    test_landmarks: PairedPoints | None = None,
    labels: PairedLabels | None = None,
    targets: PointSource | None = None,
    level: ConfidenceLevel = DEFAULT_LEVEL,
    interpolation: Interpolation | None = None,
    transform_only: bool = False,
    progress: ProgressCallback | None = None,
) -> LinearResult:
    """Align two images with the {model} model, with confidence intervals and a verdict.

    Parameters
    ----------
    fixed : image, array or path
        The 2D or 3D image that stays in place: any ITK format, or a DICOM directory.
    moving : image, array or path
        The image that is aligned to it.
    metric : str, optional
        The similarity metric; by default it is chosen from the images, or is ``mla`` with a prior.
    fixed_mask, moving_mask : image, array or path, optional
        Compare only the voxels where this mask is non-zero. It may be on any grid.
    initial : SimpleITK.Transform or path, optional
        A linear transform to start from, instead of a search.
    landmarks : (points, points), optional
        Corresponding points to start from, in the same order. Each has shape (n, d) in LPS mm, or is a point file.
    prior : Prior or path, optional
        A joint intensity density from ``learn_prior``, for the metrics ``mla`` and ``kl``.
    method : str
        The kind of second-order step.
    debias : bool
        Remove the bias that differing contrasts cause. ``False`` returns the metric's own optimum, whose interval
        can miss that bias.
    test_landmarks : (points, points), optional
        Corresponding points at which to measure the TRE, without influence on the transform.
    labels : (image or None, image), optional
        Label maps whose overlap is measured. The moving one is also resampled to the fixed grid.
    targets : points or path, optional
        Fixed points at which to report the error radius. They have shape (n, d), in LPS mm.
    level : float
        The confidence level of the reported intervals and radii.
    interpolation : str, optional
        How the registered image is resampled; by default ``nearest`` for a label map and otherwise ``linear``.
    transform_only : bool
        Save no image volumes.
    progress : callable, optional
        Called with the fraction done and the current step. Returning ``False`` raises `Cancelled`.

    Returns
    -------
    LinearResult
        The transform from fixed to moving points, its error model and the findings.

    Examples
    --------
    >>> result = regsure.register_{model}("fixed.nii.gz", "moving.nii.gz")
    >>> result.model
    '{model}'
    """
    metric = _resolve_metric(metric, has_prior=prior is not None)
    progress_range = Progress(progress)
    progress_range(0, "Reading the images")
    pair = load_pair(fixed, moving, fixed_mask, moving_mask)
    grid = pair.fixed.grid
    output_config = pair.build_output_config(targets, level, interpolation, transform_only)
    references = PairReferences.load(pair, test_landmarks, labels)
    linear_config = LinearConfig(model, method, None if prior is None else load_prior(prior).density)
    initial_matrix = resolve_initial_matrix(initial, landmarks, pair, model)
    fit_config = LinearFitConfig(linear_config, metric, initial_matrix, debias)
    fit = fit_linear(pair.fixed, pair.moving, fit_config, progress_range.create_subrange(0.1, 1))
    return references.score_result(LinearResult.from_fit(fit, grid, model, output_config=output_config))


register_rigid = validate_options(fix_first_argument(_register_linear, "rigid", name="register_rigid"))
register_affine = validate_options(fix_first_argument(_register_linear, "affine", name="register_affine"))


def _resolve_metric(metric: str | None, has_prior: bool) -> str | None:
    """Return the metric to use, or ``None`` to choose it from the images."""
    if metric is None or metric == "auto":
        return "mla" if has_prior else None
    if metric in PRIOR_METRICS and not has_prior:
        raise InputError(f"The metric {metric} needs a prior. Create one from aligned pairs with learn-prior.")
    if has_prior and metric not in PRIOR_METRICS:
        raise InputError(f"The metric {metric} does not use a prior. Choose mla or kl, or leave the prior out.")
    return metric
