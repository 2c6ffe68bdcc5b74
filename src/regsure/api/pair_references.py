"""The landmarks and label maps against which the result for a pair is scored. They do not influence its transform."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from ..confidence.transform_assessment import check_landmark_errors
from ..confidence.verdict_rules import collect_findings
from ..core.errors import InputError
from ..files.image_files import ImageSource, read_raw_image
from ..files.point_files import PointList
from ..results.pair import PairResult
from ..results.reference_scores import ReferenceScores
from ..transforms.matrices import map_points
from .inputs import LoadedPair, PairedPoints, fit_to_image, read_paired_points

type PairedLabels = tuple[ImageSource | None, ImageSource]
"""The label maps of the fixed and the moving image. Without the first, the second is only resampled."""


@dataclass(frozen=True, eq=False)
class PairReferences:
    """The references of one pair, which are read before the registration so that bad input is refused early."""

    pair: LoadedPair
    landmarks: tuple[PointList, PointList] | None
    fixed_labels: sitk.Image | None
    moving_labels: sitk.Image | None

    @classmethod
    def load(cls, pair: LoadedPair, landmarks: PairedPoints | None, labels: PairedLabels | None) -> PairReferences:
        """Read the references of ``pair``."""
        fixed_source, moving_source = (None, None) if labels is None else labels
        if moving_source is None and fixed_source is not None:
            raise InputError("Labels were given for the fixed image only. Give the moving labels too.")
        return cls(
            pair,
            None if landmarks is None else read_paired_points(landmarks, "landmarks", pair),
            _read_labels(fixed_source, pair.images.fixed, "fixed labels"),
            _read_labels(moving_source, pair.images.moving, "moving labels"),
        )

    def score_result[ResultType: PairResult](self, result: ResultType) -> ResultType:
        """Return ``result`` with the input images, its scores, and a finding if the landmarks contradict it."""
        scores, findings = ReferenceScores(), result.findings
        if self.landmarks is not None:
            fixed_points, moving_points = (points.positions for points in self.landmarks)
            errors = np.linalg.norm(map_points(result.transform, fixed_points.T).T - moving_points, axis=1)
            scores = replace(scores, landmarks=self.landmarks[0], landmark_errors=errors)
            finding = check_landmark_errors(fixed_points, errors, self.pair.voxel_size)
            findings = collect_findings([*findings, finding])
        if self.fixed_labels is not None and self.moving_labels is not None:
            from .label_overlap import overlap

            label_maps = [self.fixed_labels, self.moving_labels]
            label_overlap = overlap(label_maps, transforms=[result.transform], names=["fixed", "moving"])
            scores = replace(scores, dice=label_overlap.dice, label_table=label_overlap.build_label_table())
        images = replace(self.pair.images, fixed_labels=self.fixed_labels, moving_labels=self.moving_labels)
        return replace(result, images=images, reference_scores=scores, findings=findings)


def _read_labels(source: ImageSource | None, image: sitk.Image, name: str) -> sitk.Image | None:
    if source is None:
        return None
    return fit_to_image(read_raw_image(source, name), image, name, has_geometry=not isinstance(source, np.ndarray))
