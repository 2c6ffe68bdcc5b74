"""Automatic matching of labels across maps: by name where all maps have names, otherwise by label value."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import InputError
from ..core.verdict import Finding, FindingCode, Verdict
from .label_map import Label, LabelMap

BINARY_MASK_VALUES = {1, 255}  # The values with which tools store the inside of a mask.


@dataclass(frozen=True)
class LabelCorrespondence:
    """One label across several maps.

    Attributes
    ----------
    label : int or str
        The label value if all maps agree on it, otherwise ``name``.
    name : str
        Display name.
    keys : dict of int to tuple
        By map index, the keys of the regions that make up the label. Maps without the label have no entry.
    """

    label: Label
    name: str
    keys: dict[int, tuple[Label, ...]]

    @classmethod
    def from_keys(cls, keys: dict[int, tuple[Label, ...]], name: str) -> LabelCorrespondence:
        """Build a correspondence whose ``label`` is the maps' common key, if they have one."""
        distinct_keys = {key for map_keys in keys.values() for key in map_keys}
        return cls(distinct_keys.pop() if len(distinct_keys) == 1 else name, name, keys)


def normalise_label_name(name: str) -> str:
    """Return the form in which names are compared. Slicer's colour table files write a space as an underscore."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def get_region_names(label_map: LabelMap) -> dict[Label, str | None]:
    """Return the name of each region, if any. A name that several label values share gets the value appended."""
    use_counts = Counter(map(normalise_label_name, label_map.label_names.values()))
    names = {key: key if isinstance(key, str) else label_map.label_names.get(key) for key in label_map.regions}
    return {
        key: f"{name} ({key})" if name and use_counts[normalise_label_name(name)] > 1 else name
        for key, name in names.items()
    }


def match_labels(label_maps: Sequence[LabelMap]) -> tuple[list[LabelCorrespondence], list[Finding]]:
    """Match the labels of several maps.

    Returns
    -------
    correspondences : list of LabelCorrespondence
        Every label of any map: label values in ascending order, then names in alphabetical order.
    findings : list of Finding
        What was assumed.
    """
    if (correspondence := _match_single_labels(label_maps)) is not None:
        message = "Each map holds one label, under different values or names. They were taken as the same label."
        finding = Finding(FindingCode.SINGLE_LABELS_MATCHED, Verdict.OK, message, {"name": correspondence.name})
        return [correspondence], [finding]
    _validate_label_kinds(label_maps)
    match_by_value = any(map(_has_only_values, label_maps))
    keys_by_identity: dict[Label, dict[int, tuple[Label, ...]]] = {}
    names: dict[Label, str] = {}
    for map_index, label_map in enumerate(label_maps):
        for key, name in get_region_names(label_map).items():
            identity = key if name is None or match_by_value else normalise_label_name(name)
            if map_index in keys_by_identity.setdefault(identity, {}):
                raise InputError(f"The map {label_map.name} has two labels named {name!r}. Rename or merge them.")
            keys_by_identity[identity][map_index] = (key,)
            if name is not None and (identity not in names or isinstance(key, str)):
                names[identity] = name
    correspondences = [
        LabelCorrespondence.from_keys(keys, names.get(identity, str(identity)))
        for identity, keys in keys_by_identity.items()
    ]
    return sorted(correspondences, key=_get_sort_key), []


def select_labels(correspondences: Sequence[LabelCorrespondence], labels: Sequence[Label]) -> list[LabelCorrespondence]:
    """Select ``labels`` by value or name, in that order. A label that no map has gets a correspondence without keys."""
    selected: list[LabelCorrespondence] = []
    for label in dict.fromkeys(labels):
        name = normalise_label_name(str(label))
        candidates = [item for item in correspondences if name in (str(item.label), normalise_label_name(item.name))]
        for candidate in candidates or [LabelCorrespondence(label, str(label), {})]:
            if candidate not in selected:
                selected.append(candidate)
    return selected


def _get_sort_key(correspondence: LabelCorrespondence) -> tuple[int, int, str]:
    if isinstance(correspondence.label, int):
        return 0, correspondence.label, correspondence.name
    return 1, 0, normalise_label_name(correspondence.name)


def _has_segments(label_map: LabelMap) -> bool:
    return any(isinstance(key, str) for key in label_map.regions)


def _has_only_values(label_map: LabelMap) -> bool:
    return bool(label_map.regions) and not label_map.label_names and not _has_segments(label_map)


def _validate_label_kinds(label_maps: Sequence[LabelMap]) -> None:
    segmentation = next(filter(_has_segments, label_maps), None)
    unnamed_map = next(filter(_has_only_values, label_maps), None)
    if segmentation and unnamed_map:
        raise InputError(
            f"The map {segmentation.name} has named segments but {unnamed_map.name} has only label values, so their "
            "labels cannot be matched. Name the values with --colour-table, or pair the labels with --label-mapping "
            "(in Python, colour_table= or label_mapping=)."
        )
    anonymous_map = next((label_map for label_map in label_maps if label_map.is_anonymous), None)
    if anonymous_map and any(set(label_map.regions) - {1} for label_map in label_maps):
        raise InputError(
            f"The map {anonymous_map.name} holds the probabilities of one label, and another map holds other labels. "
            "Pair label 1 of that map with one of them by --label-mapping (in Python, label_mapping=), or give a "
            "probability map for each label."
        )


def _match_single_labels(label_maps: Sequence[LabelMap]) -> LabelCorrespondence | None:
    """Match maps of one label each whose keys differ, unless the keys are conflicting label values."""
    if any(len(label_map.regions) > 1 for label_map in label_maps):
        return None
    keys = {index: tuple(label_map.regions) for index, label_map in enumerate(label_maps) if label_map.regions}
    if len(set(keys.values())) < 2:
        return None
    identities: dict[Label, tuple[Label, str | None]] = {}  # Of the labels that are more than a binary mask.
    binary_maps = []
    for label_map in label_maps:
        for key, name in get_region_names(label_map).items():
            if name and not label_map.is_anonymous:
                identities[normalise_label_name(name)] = key, name
            elif key not in BINARY_MASK_VALUES:
                identities[key] = key, None
            elif not label_map.label_names:
                binary_maps.append(label_map)
    if len(identities) > 1:
        if not all(isinstance(key, str) for key, _ in identities.values()):
            return None
        name = " / ".join(str(key) for key, _ in identities.values())  # Segment names are free text.
        return LabelCorrespondence(name, name, keys)
    label, name = next(iter(identities.values()), (1, None))
    # A binary mask of 1 against label 7 is a mismatch; a probability map has no label value to disagree with.
    has_value_conflict = name is None and identities and not all(item.is_anonymous for item in binary_maps)
    if not binary_maps or has_value_conflict:
        return None
    return LabelCorrespondence(label, name or str(label), keys)
