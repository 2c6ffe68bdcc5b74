"""What the results of ``fuse_labels`` and ``segment_from_atlases`` share: labels, probabilities and volumes."""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.lazy_sequence import LazySequence
from ..core.table import Table
from ..files.names import build_file_stems
from ..files.records import Record, decode_grid, encode_grid
from ..files.segments import set_segment_metadata
from ..images.volume import compute_bounding_box
from ..labels.label_map import Label
from ..labels.label_volumes import LabelVolume
from ..labels.probability_maps import LabelProbabilities
from ..labels.run_length import RunLengthRegion, decode_dense, encode_region, merge_regions
from ..outputs.descriptors import ImageOutput, Output, ScalarMapOutput, TableOutput, ViewerOutput
from ..outputs.viewer.content import PlacedImage, ViewerContent, ViewerLabels
from .base import Result
from .findings import decode_findings
from .overlap import build_sparse_table
from .stored import StoredResult

LABELS_FILE, SEGMENTATION_FILE, UNCERTAINTY_FILE = "labels.nii.gz", "labels.seg.nrrd", "uncertainty.nii.gz"
VOLUME_KEYS = ("label", "name", "value", "volume", "low", "high")  # Stored keys, which equal public members.
UNCERTAINTY_LIMITS = (0.0, 0.5)  # Two labels of equal probability give 0.5.
VIEWER_MARGIN_VOXELS = 12  # Context around the labels, in voxels of the smallest spacing.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FusedLabels(Result, ABC):
    """A label map that was fused from several, with the probability and the volume of each label.

    Attributes
    ----------
    volumes : tuple of LabelVolume
        For each label, its ``name``, its ``value`` in ``labels``, and its ``volume``, ``low`` and ``high`` in mm³.
    dice : float or None
        The Dice coefficient between the fused maps, accumulated by volume; ``None`` for a single map.
    probabilities : LabelProbabilities
        The probabilities of all labels; see `probability`.
    """

    volumes: tuple[LabelVolume, ...]
    dice: float | None
    probabilities: LabelProbabilities

    @cached_property
    def labels(self) -> sitk.Image:
        """The most probable label of each voxel, as an integer image. Named labels are numbered from 1."""
        return self.probabilities.most_likely if self.stored is None else self.stored.read_image(LABELS_FILE)

    @cached_property
    def segmentation(self) -> sitk.Image:
        """The labels as a Slicer segmentation: with their names, and with a component for each layer if any overlap."""
        if self.stored is not None:
            return self.stored.read_image(SEGMENTATION_FILE)
        probabilities = self.probabilities
        layers = probabilities.label_layers
        image = probabilities.grid.create_image(layers[0] if len(layers) == 1 else np.stack(layers, axis=-1))
        segments = zip(probabilities.names, probabilities.layers, probabilities.numbers, strict=True)
        return set_segment_metadata(image, list(segments))

    @cached_property
    def uncertainty(self) -> sitk.Image:
        """One minus the probability of each voxel's label, background included, as a float32 image."""
        if self.stored is not None:
            return self.stored.read_image(UNCERTAINTY_FILE)
        return self.probabilities.grid.create_image(self.probabilities.compute_uncertainty())

    def probability(self, label: Label) -> sitk.Image:
        """Return the probability of the label with this value or name, as a float32 image from 0 to 1."""
        return self.probabilities.probability(label)

    def build_volume_table(self) -> Table:
        """Build ``volumes.csv``: each label's value in the label map, its name, and its volume with the range."""
        unit = f"mm{self.probabilities.grid.dimension}"
        rows = [
            {
                "label": row.value,
                "name": None if row.name == str(row.value) else row.name,
                f"volume_{unit}": row.volume,
                f"low_{unit}": row.low,
                f"high_{unit}": row.high,
            }
            for row in self.volumes
        ]
        return build_sparse_table(rows)

    def _list_label_outputs(self, range_description: str, image: sitk.Image | None = None) -> list[Output]:
        label_names = {row.value: row.name for row in self.volumes}
        is_layered = any(self.probabilities.layers)
        outputs: list[Output] = [
            ImageOutput(
                file_name=LABELS_FILE,
                key=None if is_layered else "labels",
                label_names=label_names,
                load=lambda: self.labels,
            ),
            ImageOutput(
                file_name=SEGMENTATION_FILE,
                key="labels" if is_layered else None,
                label_names=label_names,
                load=lambda: self.segmentation,
            ),
            ViewerOutput(title="Labels", load=partial(self._build_viewer_content, image)),
            TableOutput(
                file_name="volumes.csv",
                key="volumes",
                title="Volumes",
                description=range_description,
                load=self.build_volume_table,
            ),
            ScalarMapOutput(
                file_name=UNCERTAINTY_FILE,
                key="uncertainty",
                title="Uncertainty",
                legend="Uncertainty (1 − probability of the label)",
                limits=UNCERTAINTY_LIMITS,
                transparent_minimum=True,
                marks_maximum=True,
                load=lambda: self.uncertainty,
            ),
        ]
        for row, file_name in zip(self.volumes, self._list_probability_files(), strict=True):
            outputs.append(ImageOutput(file_name=file_name, load=partial(self.probability, row.label)))
        return outputs

    def _build_viewer_content(self, image: sitk.Image | None) -> ViewerContent:
        """Show the outlines over ``image`` or else over the foreground probability, cropped around the labels."""
        grid, regions = self.probabilities.grid, list(self.probabilities.regions)
        foreground = decode_dense(merge_regions(regions, grid.shape), grid.shape).astype(np.float32, copy=False)
        background, name = (
            (grid.create_image(foreground), "probability of any label") if image is None else (image, "image")
        )
        if foreground.any():
            margins = np.ceil(VIEWER_MARGIN_VOXELS * grid.spacing.min() / grid.spacing).astype(int)
            background = background[compute_bounding_box(foreground > 0, margins)[::-1]]
        labels = ViewerLabels("labels", PlacedImage(self.labels), {row.value: row.name for row in self.volumes})
        return ViewerContent(fixed=background, fixed_name=name, labels=[labels])

    def _list_probability_files(self) -> list[str]:
        return [f"probabilities/{stem}.nii.gz" for stem in build_file_stems(self.probabilities.names)]

    def _encode_labels(self) -> Record:
        entries = [
            {key: getattr(row, key) for key in VOLUME_KEYS} | {"layer": layer, "file": file_name}
            for row, layer, file_name in zip(
                self.volumes, self.probabilities.layers, self._list_probability_files(), strict=True
            )
        ]
        return {"dice": self.dice, "grid": encode_grid(self.probabilities.grid), "labels": entries}


def decode_fused_labels(record: Record, stored: StoredResult) -> dict[str, Any]:
    """Read the fields of `FusedLabels`. Each label's probabilities are read on use."""
    entries = record["labels"]
    probabilities = LabelProbabilities(
        grid=decode_grid(record["grid"]),
        labels=tuple(entry["label"] for entry in entries),
        names=tuple(entry["name"] for entry in entries),
        regions=LazySequence(len(entries), partial(_read_probabilities, stored)),
        layers=tuple(entry["layer"] for entry in entries),
    )
    return {
        "volumes": tuple(LabelVolume(**{key: entry[key] for key in VOLUME_KEYS}) for entry in entries),
        "dice": record["dice"],
        "probabilities": probabilities,
        "findings": decode_findings(record),
    }


def _read_probabilities(stored: StoredResult, label_index: int) -> RunLengthRegion:
    return encode_region(sitk.GetArrayFromImage(stored.read_image(stored.record["labels"][label_index]["file"])))
