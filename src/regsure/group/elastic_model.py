"""The deformable model of a group: each member's field, its error model and its findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..confidence.field_assessment import FieldAssessment, assess_field
from ..confidence.verdict_rules import collect_findings
from ..core.array_store import ArrayStore
from ..core.progress import Progress
from ..core.task_runner import TaskRunner
from ..core.verdict import Verdict, combine_verdicts
from ..elastic.deformation import Deformation
from ..elastic.domain import RegistrationDomain
from ..elastic.level_solver import DeformationModel
from ..elastic.warped_level import WarpedLevel
from ..images.volume import Volume
from ..transforms.displacement_field import DisplacementField
from ..transforms.folding import remove_folds
from .blending import RunningMean, WeightedImage
from .image_summary import ImageSummary
from .initialisation import TemplateInitialisation, initialise_template
from .member_alignment import MemberAlignment, check_linear_agreement, select_members
from .planar_embedding import PlanarEmbedding
from .stored_deformation import StoredDeformation, store_error_model
from .template_optimiser import MeanImage, TemplateOptimiser, warp_weighted


@dataclass(frozen=True, kw_only=True)
class TemplateConfig:
    """The options of the deformable model. ``register_group`` describes them."""

    data_term: str | None
    smoothness: float
    round_count: int


def register_elastic_group(
    summaries: Sequence[ImageSummary],
    embedding: PlanarEmbedding | None,
    config: TemplateConfig,
    runner: TaskRunner,
    checkpoint: ArrayStore,
    progress: Progress,
) -> tuple[list[MemberAlignment], list[StoredDeformation]]:
    """Build the template, and return each member's alignment and deformation.

    The alignments are in the space of ``summaries``. With an ``embedding`` that is 2D, and the deformations are 3D.
    """
    initialisation = initialise_template(summaries, runner, checkpoint, progress.create_subrange(0, 0.15))
    optimiser = TemplateOptimiser(summaries, initialisation, config.round_count, runner, checkpoint)
    data_term = config.data_term or initialisation.data_term
    optimiser.optimise_fields(data_term, config.smoothness, progress.create_subrange(0.15, 0.75))
    matrices, domain, slab_domain = list(initialisation.matrices), initialisation.domain, initialisation.domain
    if embedding is not None:
        matrices = [embedding.embed_pose(member, matrix) for member, matrix in enumerate(matrices)]
        slab = replace(embedding, slice_count=1, slice_spacing=embedding.slice_count * embedding.slice_spacing)
        domain, slab_domain = (RegistrationDomain(plane.embed_grid(domain.grid), True) for plane in (embedding, slab))
    store = ArrayStore()
    alignments = _assess_members(
        optimiser, initialisation, slab_domain, matrices, data_term, runner, store, progress.create_subrange(0.75, 0.95)
    )
    centring_field = optimiser.compute_centring_field(
        [member for member, alignment in enumerate(alignments) if alignment.in_template]
    )
    tasks = ((optimiser.read_field(member), centring_field) for member in range(len(summaries)))
    fields = runner.run_tasks(
        _centre_field, tasks, len(summaries), progress.create_subrange(0.95, 1), "Centring the template"
    )
    deformations = []
    for member, field in enumerate(fields):
        layered_field = DisplacementField(field.vectors.repeat(domain.layer_count, axis=1), field.control_grid)
        deformations.append(
            StoredDeformation.from_deformation(store, str(member), Deformation(matrices[member], domain, layered_field))
        )
    return alignments, deformations


def _assess_members(
    optimiser: TemplateOptimiser,
    initialisation: TemplateInitialisation,
    domain: RegistrationDomain,
    matrices: Sequence[np.ndarray],
    data_term: str,
    runner: TaskRunner,
    store: ArrayStore,
    progress: Progress,
) -> list[MemberAlignment]:
    """Assess each member as a pair with the mean intensities of the others, and write its error model to ``store``."""
    member_count, is_included, step = len(matrices), initialisation.is_included, "Assessing the members"

    def get_arguments(member: int) -> tuple[Volume, DisplacementField, np.ndarray]:
        return (
            optimiser.load_intensities(member),
            optimiser.read_field(member),
            initialisation.intensity_scalings[member],
        )

    included, running_mean = np.flatnonzero(is_included).tolist(), RunningMean()
    for image in runner.run_tasks(
        _warp_member, map(get_arguments, included), len(included), progress.create_subrange(0, 0.1), step
    ):
        running_mean.add_image(image)
    assess_member = partial(_assess_member, MeanImage(running_mean.mean, len(included)), domain, data_term)
    tasks = ((*get_arguments(member), matrices[member], is_included[member]) for member in range(member_count))
    results = runner.run_tasks(assess_member, tasks, member_count, progress.create_subrange(0.1, 1), step)
    alignments, linear_agreements = [], []
    for member, (assessment, intensity_scaling) in enumerate(results):
        store_error_model(store, str(member), assessment.error_model)
        linear_agreements.append(assessment.scores.linear)
        alignment = MemberAlignment(
            matrix=initialisation.matrices[member],
            intensity_scaling=intensity_scaling,
            edge_agreement=assessment.scores.elastic,
            overlap_fraction=assessment.scores.overlap,
            findings=assessment.findings,
            in_template=bool(is_included[member]) and combine_verdicts(assessment.findings) is not Verdict.FAILED,
        )
        alignments.append(alignment)
    return _exclude_dissimilar_members(alignments, linear_agreements)


def _exclude_dissimilar_members(
    alignments: Sequence[MemberAlignment], linear_agreements: Sequence[float]
) -> list[MemberAlignment]:
    median_agreement = float(np.median(linear_agreements))
    findings = [check_linear_agreement(agreement, median_agreement) for agreement in linear_agreements]
    is_acceptable = [
        alignment.in_template and finding is None for alignment, finding in zip(alignments, findings, strict=True)
    ]
    return [
        replace(alignment, findings=collect_findings([finding, *alignment.findings]), in_template=in_template)
        for alignment, finding, in_template in zip(
            alignments, findings, select_members(np.array(is_acceptable)).tolist(), strict=True
        )
    ]


def _warp_member(
    stack: Volume, field: DisplacementField, intensity_scaling: np.ndarray, progress: Progress
) -> WeightedImage:
    return warp_weighted(stack.values, stack.valid_fraction, field, stack.grid).rescale(intensity_scaling)


def _assess_member(
    template: MeanImage,
    domain: RegistrationDomain,
    data_term: str,
    stack: Volume,
    field: DisplacementField,
    intensity_scaling: np.ndarray,
    matrix: np.ndarray,
    is_included: bool,
    progress: Progress,
) -> tuple[FieldAssessment, np.ndarray]:
    """Return the assessment of a member against the other members, and its intensity scaling to their mean."""
    warped = warp_weighted(stack.values, stack.valid_fraction, field, stack.grid)
    target = template.build_target(warped.rescale(intensity_scaling) if is_included else None)
    reference = Volume(target.values, stack.grid, valid_fraction=target.weight)
    pair = WarpedLevel.from_stacks(reference, stack, field)
    assessment = assess_field(pair, domain, matrix=matrix, model=DeformationModel(data_term), progress=progress)
    return assessment, warped.fit_intensity_scaling(target)


def _centre_field(field: DisplacementField, centring_field: DisplacementField, progress: Progress) -> DisplacementField:
    return remove_folds(field.compose_with(centring_field.vectors))
