"""The result of ``segment_from_atlases``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import SimpleITK as sitk

from ..core.table import Table
from ..files.records import Record
from ..labels.label_volumes import RANGE_LEVEL
from ..outputs.descriptors import Output, Summary, TableOutput
from .findings import HasFindings, decode_findings, encode_findings
from .fused_labels import FusedLabels, decode_fused_labels
from .overlap import build_sparse_table
from .stored import StoredResult

ATLAS_KEYS = ("name", "used", "weight", "agreement")  # Stored keys, which equal public members.


@dataclass(frozen=True, kw_only=True, eq=False)
class AtlasContribution(HasFindings):
    """One atlas's part in a segmentation.

    Attributes
    ----------
    name : str
        Display name.
    findings, verdict, reasons
        Those of its registration to the image.
    used : bool
        Whether it was fused. A failed registration is not, nor an atlas whose labels lie far from the others'.
    weight : float
        Its mean fraction of the vote within the labels. The fractions of all atlases sum to 1.
    agreement : float or None
        The Tanimoto of its registered labels with those of the other atlases; ``None`` if its registration failed.
    """

    name: str
    used: bool
    weight: float
    agreement: float | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AtlasSegmentation(FusedLabels):
    """The result of `segment_from_atlases`: labels on the grid of the segmented image.

    Attributes
    ----------
    labels, segmentation, uncertainty : SimpleITK.Image
        The labels as a label map and as a Slicer segmentation, and one minus the probability of each voxel's label.
    volumes : tuple of LabelVolume
        Each label's ``volume`` in mm³, with a 95% prediction interval from ``low`` to ``high``.
    dice : float or None
        The Dice coefficient between the registered atlases that were used, accumulated by volume.
    atlases : tuple of AtlasContribution
        Each atlas's verdict and weight.
    image : SimpleITK.Image or None
        The segmented image, for the report. It is not saved.

    Examples
    --------
    >>> import SimpleITK as sitk
    >>> atlas = sitk.ReadImage("moving.nii.gz")
    >>> result = regsure.segment_from_atlases("fixed.nii.gz", [atlas], [sitk.OtsuThreshold(atlas, 0, 1)])
    >>> result.volumes[0].volume > 0, len(result.atlases)
    (True, 1)
    """

    FORMAT_NAME = "segment"
    FORMAT_VERSION = 1

    atlases: tuple[AtlasContribution, ...]
    image: sitk.Image | None = None

    def build_summary(self) -> Summary:
        used_count = sum(atlas.used for atlas in self.atlases)
        headline = f"Segmented from {used_count} of {len(self.atlases)} atlases; labels: {len(self.volumes)}"
        if self.dice is not None:
            headline += f", Dice between the atlases: {self.dice:.2f}"
        return Summary(
            title="Segmentation from atlases",
            headline=headline,
            verdict=self.verdict,
            findings=self.findings,
            values={"dice": self.dice, "atlases_used": used_count},
        )

    def list_outputs(self) -> Sequence[Output]:
        range_description = f"The range is a {RANGE_LEVEL:.0%} prediction interval from the registered atlases."
        return [
            *self._list_label_outputs(range_description, self.image),
            TableOutput(file_name="atlases.csv", key="atlases", title="Atlases", load=self._build_atlas_table),
        ]

    def to_record(self) -> Record:
        atlases = [
            {key: getattr(atlas, key) for key in ATLAS_KEYS}
            | {"verdict": atlas.verdict, "findings": encode_findings(atlas.findings)}
            for atlas in self.atlases
        ]
        return self._encode_labels() | {"atlases": atlases}

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Self:
        atlases = tuple(
            AtlasContribution(**{key: entry[key] for key in ATLAS_KEYS}, findings=decode_findings(entry))
            for entry in record["atlases"]
        )
        return cls(**decode_fused_labels(record, stored), atlases=atlases)

    def _build_atlas_table(self) -> Table:
        rows = [
            {
                "atlas": atlas.name,
                "verdict": str(atlas.verdict),
                "used": "yes" if atlas.used else "no",
                "weight": atlas.weight,
                "tanimoto_with_the_rest": atlas.agreement,
            }
            for atlas in self.atlases
        ]
        return build_sparse_table(rows)
