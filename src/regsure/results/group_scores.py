"""The label atlas, the overlap scores and the model quality of a group, as outputs and in their stored form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import SimpleITK as sitk

from ..core.lazy_sequence import LazySequence
from ..core.table import Table
from ..files.names import build_file_stems
from ..files.records import Record
from ..images.grid import Grid
from ..labels.probability_maps import LabelProbabilities
from ..labels.run_length import RunLengthRegion, encode_region
from ..outputs.descriptors import ImageOutput, Output, ScalarMapOutput
from .overlap import LABEL_SCALAR_KEYS, Overlap
from .quality import SETTING_KEYS, ModelQuality
from .stored import StoredResult

OVERLAP_FILE = "overlap.csv"
MAX_DISPLAYED_PROBABILITY_MAPS = 10  # Each is a full volume in a Slicer scene.
_ALL_LABELS = "all labels"
# Version 1 stores only the four scores. Its model quality always had these values of SETTING_KEYS.
_VERSION_1_QUALITY_SETTINGS = (1000, 15, "shuffle", 1.5, "sphere", 0.7, True, 200_000, 0)


def list_atlas_outputs(atlas: LabelProbabilities) -> list[Output]:
    """List the most likely labels and the probability map of each label."""
    label_names = dict(zip(atlas.numbers, atlas.names, strict=True))
    load_labels = partial(getattr, atlas, "most_likely")
    outputs: list[Output] = [
        ImageOutput(file_name="atlas_labels.nii.gz", key="atlas", label_names=label_names, load=load_labels)
    ]
    for label, file_name in zip(atlas.labels, _list_atlas_files(atlas), strict=True):
        probability_map = ScalarMapOutput(
            file_name=file_name,
            key=f"probability of {label}" if len(atlas.labels) <= MAX_DISPLAYED_PROBABILITY_MAPS else None,
            legend="Probability",
            limits=(0.0, 1.0),
            transparent_minimum=True,
            load=partial(atlas.probability, label),
        )
        outputs.append(probability_map)
    return outputs


def build_overlap_table(before: Overlap, after: Overlap) -> Table:
    """Tabulate the overlap before and after the registration: of all labels, then of each."""
    scores_before, scores_after = (
        {_ALL_LABELS: (scores.tanimoto, scores.dice)} | {row.name: (row.tanimoto, row.dice) for row in scores.labels}
        for scores in (before, after)
    )
    rows = []
    for name, (tanimoto, dice) in scores_after.items():
        tanimoto_before, dice_before = scores_before.get(name, (None, None))
        rows.append([name, tanimoto_before, tanimoto, dice_before, dice])
    return Table(["label", "tanimoto_before", "tanimoto_after", "dice_before", "dice_after"], rows)


def encode_atlas(atlas: LabelProbabilities) -> list[Record]:
    """Describe each label of the atlas, with the file of its probability map."""
    columns = zip(atlas.labels, atlas.numbers, atlas.names, atlas.layers, _list_atlas_files(atlas), strict=True)
    return [dict(zip(("label", "number", "name", "layer", "file"), values, strict=True)) for values in columns]


def decode_atlas(entries: Sequence[Record], grid: Grid, stored: StoredResult) -> LabelProbabilities:
    """Reverse `encode_atlas`. The maps are read on demand. Version 1 has no names and no layers."""
    return LabelProbabilities(
        grid=grid,
        labels=tuple(entry["label"] for entry in entries),
        names=tuple(entry.get("name", str(entry["label"])) for entry in entries),
        regions=LazySequence(len(entries), partial(_read_region, stored, [entry["file"] for entry in entries])),
        layers=tuple(entry.get("layer", 0) for entry in entries),
    )


def decode_overlap(record: Record, stage: str, grid: Grid, stored: StoredResult) -> Overlap:
    """Read the overlap at ``stage``, ``"before"`` or ``"after"``. Version 1 has each label's only in its table."""
    if "labels" not in record:
        labels = [
            dict.fromkeys([*LABEL_SCALAR_KEYS, "tolerance"])
            | {"label": int(row["label"]) if row["label"].isdecimal() else row["label"], "name": row["label"]}
            | {key: float(row[f"{key}_{stage}"]) for key in ("tanimoto", "dice")}
            | {"volumes": ()}
            for row in stored.read_table(OVERLAP_FILE)[1:]
            if row[f"dice_{stage}"]
        ]
        unknown = {"weighting": "equal", "fuzzy": stage == "after", "absent": (), "maps": (), "tolerance": None}
        record = record | unknown | {"labels": labels, "spacing": grid.spacing[::-1].tolist(), "notes": ()}
    return Overlap.from_record(record, stored)


def decode_quality(record: Record, names: Sequence[str]) -> ModelQuality:
    """Read the model quality of the images with ``names``."""
    settings = dict(zip(SETTING_KEYS, _VERSION_1_QUALITY_SETTINGS, strict=True))
    defaults = {"to_sample": (), "images": names, "modes": (), "settings": settings, "voxels": 0, "notes": ()}
    return ModelQuality.from_arrays(defaults | record, {}, 0)


def _list_atlas_files(atlas: LabelProbabilities) -> list[str]:
    return [f"atlas/{stem}.nii.gz" for stem in build_file_stems(atlas.labels)]


def _read_region(stored: StoredResult, file_names: Sequence[str], index: int) -> RunLengthRegion:
    return encode_region(sitk.GetArrayFromImage(stored.read_image(file_names[index])))
