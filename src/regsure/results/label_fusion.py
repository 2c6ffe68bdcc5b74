"""The result of ``fuse_labels``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from ..assessment.overlap_scores import MapAgreement
from ..core.table import Table
from ..files.records import Record
from ..outputs.descriptors import Output, Summary, TableOutput
from .fused_labels import FusedLabels, decode_fused_labels
from .overlap import build_agreement_table, decode_agreement, encode_agreement
from .stored import StoredResult

METHOD_NAMES = {"vote": "vote", "staple": "STAPLE"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LabelFusion(FusedLabels):
    """The result of `fuse_labels`: the consensus of several label maps.

    Attributes
    ----------
    labels, segmentation, uncertainty : SimpleITK.Image
        The consensus as a label map and as a Slicer segmentation, and one minus the probability of each voxel's label.
    volumes : tuple of LabelVolume
        Each label's volume in mm³, with its range over the maps.
    method : str
        ``"vote"`` or ``"staple"``.
    dice : float
        The Dice coefficient between the maps, accumulated by volume.
    maps : tuple of MapAgreement
        Each map's Tanimoto with the others, and whether it is an outlier.
    sensitivity, specificity : ndarray, shape (label_count, map_count), or None
        STAPLE's estimate of each map's performance for each label.

    Examples
    --------
    >>> import numpy as np
    >>> maps = [np.array([[0, 1, 1, 0]]), np.array([[0, 1, 1, 1]]), np.array([[0, 1, 0, 0]])]
    >>> [(row.volume, row.low, row.high) for row in regsure.fuse_labels(maps).volumes]
    [(2.0, 1.0, 3.0)]
    """

    FORMAT_NAME = "fuse"
    FORMAT_VERSION = 1

    method: str
    maps: tuple[MapAgreement, ...]
    sensitivity: np.ndarray | None = None
    specificity: np.ndarray | None = None

    def build_summary(self) -> Summary:
        return Summary(
            title="Label fusion",
            headline=(
                f"Fused {len(self.maps)} maps by {METHOD_NAMES[self.method]}; labels: {len(self.volumes)}, "
                f"Dice between the maps: {self.dice:.2f}"
            ),
            verdict=self.verdict,
            findings=self.findings,
            values={"dice": self.dice},
        )

    def list_outputs(self) -> Sequence[Output]:
        outputs = self._list_label_outputs("The range runs from the smallest to the largest volume in any map.")
        build_table = partial(build_agreement_table, self.maps)
        outputs.append(TableOutput(file_name="maps.csv", key="maps", title="Maps", load=build_table))
        if self.sensitivity is not None:
            outputs.append(
                TableOutput(
                    file_name="performance.csv",
                    key="performance",
                    title="Performance of each map",
                    load=self._build_performance_table,
                )
            )
        return outputs

    def to_record(self) -> Record:
        return self._encode_labels() | {
            "method": self.method,
            "maps": encode_agreement(self.maps),
            "sensitivity": self.sensitivity,
            "specificity": self.specificity,
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Self:
        sensitivity, specificity = (
            None if record[key] is None else np.array(record[key], float) for key in ("sensitivity", "specificity")
        )
        return cls(
            **decode_fused_labels(record, stored),
            method=record["method"],
            maps=decode_agreement(record["maps"]),
            sensitivity=sensitivity,
            specificity=specificity,
        )

    def _build_performance_table(self) -> Table:
        performance = np.stack([np.asarray(self.sensitivity), np.asarray(self.specificity)], axis=-1).tolist()
        rows = [
            [volume.name, agreement.name, *performance[label_index][map_index]]
            for label_index, volume in enumerate(self.volumes)
            for map_index, agreement in enumerate(self.maps)
        ]
        return Table(["label", "map", "sensitivity", "specificity"], rows)
