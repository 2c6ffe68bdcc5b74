"""Explicit matching of labels across maps, whatever their values or names."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping, Sequence
from numbers import Integral

from ..core.errors import InputError, join_names
from .correspondence import LabelCorrespondence, get_region_names, normalise_label_name
from .label_map import Label, LabelMap

LabelGroup = Label | Sequence[Label] | None
"""A label of one map, several labels to be merged, or ``None`` if the map does not have the structure."""

LabelMapping = Mapping[Label, LabelGroup] | Sequence[str | Sequence[LabelGroup]] | str
"""Which labels correspond. Each row is one structure, in one of these forms:

- ``{"GTV": "GTV_Mass"}``: a label of the first map, and its counterpart in all other maps;
- ``[("GTV", "GTV_Mass", 3)]``: one ``LabelGroup`` for each map;
- ``["GTV=GTV_Mass=3"]``: the same as text. Commas separate labels to be merged.
"""


def parse_label_mapping(label_mapping: LabelMapping) -> list[list[LabelGroup]]:
    """Convert any form of a label mapping to rows of two or more entries."""
    rows: list[list[LabelGroup]] = []
    if isinstance(label_mapping, Mapping):
        rows = [[key, value] for key, value in label_mapping.items()]
    else:
        for row in [label_mapping] if isinstance(label_mapping, str) else label_mapping:
            if isinstance(row, str):
                entries = next(csv.reader([" ".join(row.splitlines())], delimiter="="))
                rows.append([entry.strip() or None for entry in entries])
            else:
                rows.append(list(row) if isinstance(row, Sequence) else [row])
    for entries_of_row in rows or [[]]:
        if len(entries_of_row) < 2 or all(entry is None for entry in entries_of_row):
            raise InputError(
                f"`label_mapping` has the row {entries_of_row!r}, which pairs no labels. Give a label for each map, as "
                "in GTV=GTV_Mass (in Python, {'GTV': 'GTV_Mass'})."
            )
    return rows


def resolve_label_mapping(
    rows: Sequence[Sequence[LabelGroup]], label_maps: Sequence[LabelMap]
) -> list[LabelCorrespondence]:
    """Find the regions that each row of a label mapping names.

    Parameters
    ----------
    rows : sequence of sequence of LabelGroup
        From ``parse_label_mapping``. The second entry of a row of two applies to all maps but the first.
    label_maps : sequence of LabelMap
        A label value that a map lacks counts as empty there. An unknown name raises ``InputError``.

    Returns
    -------
    list of LabelCorrespondence
        One for each row, named after its distinct entries, as in ``GTV / GTV_Mass``.
    """
    correspondences: list[LabelCorrespondence] = []
    for row in rows:
        if len(row) not in (2, len(label_maps)):
            raise InputError(
                f"`label_mapping` has a row of {len(row)} entries for {len(label_maps)} label maps: {list(row)!r}. "
                "Give one entry for each map, or two: for the first map and for all others."
            )
        keys, entry_names = {}, []
        for map_index, label_map in enumerate(label_maps):
            if map_keys := _find_keys(row[min(map_index, len(row) - 1)], label_map):
                keys[map_index] = map_keys
                region_names = get_region_names(label_map)
                entry_names.append(" + ".join(region_names.get(key) or str(key) for key in map_keys))
        correspondence = LabelCorrespondence.from_keys(keys, " / ".join(dict.fromkeys(entry_names)))
        if any(correspondence.label == other.label for other in correspondences):
            raise InputError(f"`label_mapping` has two rows for the label {correspondence.name!r}. Remove one.")
        correspondences.append(correspondence)
    return correspondences


def _find_keys(entry: LabelGroup, label_map: LabelMap) -> tuple[Label, ...]:
    """Return the region keys that ``entry`` names. A value that the map lacks is returned too."""
    if entry is None:
        return ()
    if isinstance(entry, Sequence) and not isinstance(entry, str):
        return tuple(dict.fromkeys(key for label in entry for key in _find_keys(label, label_map)))
    text = str(entry)
    if text in label_map.regions:
        return (text,)
    segment_names = [key for key in label_map.regions if isinstance(key, str)]
    names: dict[Label, str] = {name: name for name in segment_names} or dict(label_map.label_names.items())
    if not segment_names and (isinstance(entry, Integral) or re.fullmatch(r"-?\d+", text)):
        return (int(text),)
    if keys := tuple(key for key, name in names.items() if normalise_label_name(name) == normalise_label_name(text)):
        return keys
    if "," in text:
        return _find_keys([label.strip() for label in text.split(",")], label_map)
    available = [repr(name or key) for key, name in get_region_names(label_map).items()]
    raise InputError(
        f"`label_mapping` names the label {entry!r}, which the map {label_map.name} does not have. Choose from: "
        f"{join_names(available) or 'none, because the map is empty'}."
    )
