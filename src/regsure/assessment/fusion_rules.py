"""Verdict rules for label fusion and for segmentation from atlases. Each returns its findings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..core.errors import join_names
from ..core.verdict import Finding, FindingCode, Verdict
from ..labels.label_volumes import LabelVolume
from ..labels.probability_maps import LabelProbabilities

# Dice between the fused maps, accumulated by volume. Registered atlases of `hippocampus` reach about 0.8, and the
# cortical labels of `brain-slices` just over 0.5. The lower limit is a judgement, not a measurement.
MIN_RELIABLE_DICE = 0.5
MIN_USABLE_DICE = 0.2
MIN_RELIABLE_MAP_COUNT = 3  # With fewer maps no majority exists, and their performance cannot be identified.


def check_agreement(dice: float) -> list[Finding]:
    """Check that the fused maps agree well enough for their consensus to describe one anatomy."""
    if dice >= MIN_RELIABLE_DICE:
        return []
    severity = Verdict.CHECK if dice >= MIN_USABLE_DICE else Verdict.FAILED
    message = (
        f"The fused label maps agree poorly: their Dice is {dice:.2f}, below {MIN_RELIABLE_DICE}. Check that they are "
        "aligned, and that their labels mean the same."
    )
    return [Finding(FindingCode.LOW_LABEL_AGREEMENT, severity, message, {"dice": dice, "limit": MIN_RELIABLE_DICE})]


def check_empty_labels(volumes: Sequence[LabelVolume]) -> list[Finding]:
    """Report the labels that are the most probable label of no voxel. If all are, the result has failed."""
    names = [row.name for row in volumes if not row.volume]
    if not names:
        return []
    severity = Verdict.FAILED if len(names) == len(volumes) else Verdict.OK
    message = f"Too few maps agree on these labels, so they are empty in the result: {join_names(names)}."
    return [Finding(FindingCode.EMPTY_FUSED_LABEL, severity, message, {"label_count": len(names)})]


def check_layers(probabilities: LabelProbabilities) -> list[Finding]:
    """Report that overlapping labels do not fit in one label map."""
    layer_count = len(set(probabilities.layers))
    if layer_count == 1:
        return []
    message = (
        f"Some labels overlap, so they were fused in {layer_count} layers. The segmentation keeps the layers; in the "
        "label map, smaller labels cover larger ones."
    )
    return [Finding(FindingCode.OVERLAPPING_LABELS, Verdict.OK, message, {"layer_count": layer_count})]


def check_staple(map_count: int, converged: bool) -> list[Finding]:
    """Check that STAPLE had enough maps, and that it converged."""
    findings = []
    if map_count < MIN_RELIABLE_MAP_COUNT:
        message = f"STAPLE cannot tell which of {map_count} maps is right. Give {MIN_RELIABLE_MAP_COUNT} or more."
        findings.append(Finding(FindingCode.FEW_LABEL_MAPS, Verdict.CHECK, message, {"map_count": map_count}))
    if not converged:
        message = "STAPLE did not converge. Compare its result with a vote."
        findings.append(Finding(FindingCode.STAPLE_NOT_CONVERGED, Verdict.CHECK, message))
    return findings


def check_atlases(names: Sequence[str], verdicts: Sequence[Verdict], is_used: Sequence[bool]) -> list[Finding]:
    """Check the registrations of the atlases, and report those that were left out."""
    if all(verdict == Verdict.FAILED for verdict in verdicts):
        message = "The registration of every atlas failed. Check that the atlases show the anatomy of the image."
        return [Finding(FindingCode.NO_USABLE_ATLAS, Verdict.FAILED, message, {"atlas_count": len(names)})]
    findings, used_count = [], sum(is_used)
    excluded = [
        f"{name} ({'failed registration' if verdict == Verdict.FAILED else 'labels far from the others'})"
        for name, verdict, used in zip(names, verdicts, is_used, strict=True)
        if not used
    ]
    if excluded:
        severity = Verdict.CHECK if len(excluded) >= used_count else Verdict.OK
        message = f"{len(excluded)} of {len(names)} atlases were left out: {join_names(excluded)}."
        findings.append(Finding(FindingCode.ATLAS_EXCLUDED, severity, message, {"atlas_count": len(excluded)}))
    if used_count < MIN_RELIABLE_MAP_COUNT:
        message = (
            f"Atlases used: {used_count}. With fewer than {MIN_RELIABLE_MAP_COUNT}, no majority can correct a "
            "registration error, and the probabilities understate it. Add atlases."
        )
        findings.append(Finding(FindingCode.FEW_LABEL_MAPS, Verdict.CHECK, message, {"map_count": used_count}))
    check_count = sum(used and verdict == Verdict.CHECK for verdict, used in zip(verdicts, is_used, strict=True))
    if 2 * check_count > used_count:
        message = f"The registrations of {check_count} of the {used_count} atlases used have the verdict check."
        findings.append(Finding(FindingCode.ATLASES_DOUBTFUL, Verdict.CHECK, message, {"atlas_count": check_count}))
    return findings


def check_truncated_labels(probabilities: LabelProbabilities) -> list[Finding]:
    """Report the labels that touch the border of the image, whose volumes may be incomplete."""
    border_values = {
        value
        for layer in probabilities.label_layers
        for axis in np.flatnonzero(np.array(layer.shape) > 1)
        for value in np.unique(layer.take([0, -1], axis)).tolist()
    }
    labels = zip(probabilities.names, probabilities.numbers, strict=True)
    names = [name for name, value in labels if value in border_values]
    if not names:
        return []
    message = f"These labels touch the border of the image, so their volumes may be incomplete: {join_names(names)}."
    return [Finding(FindingCode.LABEL_TRUNCATED, Verdict.OK, message, {"label_count": len(names)})]
