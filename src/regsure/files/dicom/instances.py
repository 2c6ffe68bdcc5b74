"""Read the headers of DICOM files, and select one series from a directory."""

from __future__ import annotations

import logging
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset, config, uid
from pydicom.filereader import read_partial

from ...core.errors import InputError
from ..paths import Choice, InputPath
from .attributes import PARSING_ERRORS, Attributes
from .detection import DICOM_SUFFIXES, is_dicom_file, is_empty_numbered_file
from .frames import Frame, describe_frames
from .pixels import PixelData

logger = logging.getLogger(__name__)

SEGMENTATION_CLASSES = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # The second is the label map class.
LABEL_CLASSES = (*SEGMENTATION_CLASSES, uid.RTStructureSetStorage)
MAX_FRAMES_PER_INSTANCE = 500_000  # A design limit: 2,000 volumes of 250 slices. Bounds the time to describe them.
_PIXEL_DATA_TAG = 0x7FE00010
_FLOAT_PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009)
_TRUNCATED = "is truncated or damaged"


@dataclass(eq=False)
class Instance:
    """What the readers keep of one file's header. It holds no patient attribute.

    ``frames`` is empty for an object without pixels. ``problem`` completes the sentence "The file ..." if the file
    cannot be used; it becomes an error only if the file's series is selected.
    """

    path: Path
    sop_class: str = ""
    sop_uid: str = ""
    series_uid: str = ""
    series_number: str = ""
    series_description: str = ""
    modality: str = ""
    frames: list[Frame] = field(default_factory=list)
    problem: str = ""

    @property
    def class_name(self) -> str:
        return str(uid.UID(self.sop_class, config.IGNORE).name)


def find_series(source: InputPath, prefer_labels: bool = False) -> list[Instance]:
    """Return the instances of a DICOM file, or of the selected series in a directory and its subdirectories.

    Parameters
    ----------
    source : InputPath
        Its ``series`` selector is applied.
    prefer_labels : bool
        Without a selector, whether a SEG or RTSTRUCT takes precedence over the images beside it, or the reverse.

    Raises
    ------
    InputError
        If there is no image or label object, the choice is ambiguous, or a file of the series is unusable.
    """
    instances = _read_instances(_list_files(source.path) if source.path.is_dir() else [source.path])
    _validate_instances([instance for instance in instances if not instance.series_uid], source)
    series: dict[str, list[Instance]] = defaultdict(list)
    for instance in instances:
        if instance.sop_class in LABEL_CLASSES:  # Each is complete in itself, whatever series it is in.
            series[instance.sop_uid].append(instance)
        elif instance.frames or instance.problem:
            series[instance.series_uid].append(instance)
    if not series:
        class_names = sorted({instance.class_name for instance in instances})
        contents = f", only {' and '.join(class_names)}" if class_names else ""
        raise source.build_error(f"holds no DICOM images{contents}. Give an image file or a DICOM image series.")

    choices = _list_choices(series)
    if "series" not in source.selectors:
        choices = [item for item in choices if (item.value[0].sop_class in LABEL_CLASSES) == prefer_labels] or choices
    selected = source.select("series", "series", choices)
    _validate_instances(selected, source)
    logger.debug("Reading %d of %d DICOM files for the %s", len(selected), len(instances), source.name)
    # A second copy of a file counts once. Some anonymisers give all files one UID, so that alone is not enough.
    return list({_get_identity(instance): instance for instance in selected}.values())


def read_instance(path: Path) -> Instance:
    """Read one file's header, up to its pixel data."""
    instance = Instance(path)
    pixel_element: list[int] = []

    def is_pixel_element(tag: int, representation: str | None, length: int) -> bool:
        """Stop pydicom at the pixel data, and record its tag, offset and length."""
        if int(tag) != _PIXEL_DATA_TAG and int(tag) not in _FLOAT_PIXEL_DATA_TAGS:
            return False
        pixel_element[:] = int(tag), stream.tell(), length
        return True

    with path.open("rb") as stream:
        try:
            dataset = read_partial(stream, is_pixel_element, force=True)
            attributes = Attributes(dataset.file_meta, dataset)
            instance.sop_class = attributes.get_text("SOPClassUID") or attributes.get_text("MediaStorageSOPClassUID")
            instance.sop_uid = attributes.get_text("SOPInstanceUID")
            instance.series_number = attributes.get_text("SeriesNumber")
            instance.series_description = attributes.get_text("SeriesDescription")
            instance.modality = attributes.get_text("Modality")
            if not instance.series_description.isascii():
                instance.series_description = str(dataset.SeriesDescription)
        except PARSING_ERRORS:
            instance.problem = _TRUNCATED
            return instance
    if not pixel_element:
        has_known_class = instance.class_name != instance.sop_class
        requires_pixels = "Image Storage" in instance.class_name or instance.sop_class in SEGMENTATION_CLASSES
        if requires_pixels or not (has_known_class or instance.modality):
            instance.problem = _TRUNCATED
        if attributes.get_text("Rows") or not instance.problem:  # Otherwise the file may end inside the UID.
            instance.series_uid = attributes.get_text("SeriesInstanceUID")
        return instance

    instance.series_uid = attributes.get_text("SeriesInstanceUID")
    pixel_data = _describe_pixel_data(path, dataset, attributes, *pixel_element)
    if min(*pixel_data.shape, pixel_data.bits_stored) < 1 or not pixel_data.has_valid_length(path.stat().st_size):
        instance.problem = _TRUNCATED
    elif pixel_data.shape[0] > MAX_FRAMES_PER_INSTANCE:
        instance.problem = f"has {pixel_data.shape[0]:,} frames, over the limit of {MAX_FRAMES_PER_INSTANCE:,}"
    else:
        try:
            instance.frames = describe_frames(dataset, attributes, pixel_data)
        except PARSING_ERRORS as error:
            instance.problem = f"cannot be used: {error}"
    return instance


def _describe_pixel_data(
    path: Path, dataset: Dataset, attributes: Attributes, tag: int, offset: int, length: int
) -> PixelData:
    transfer_syntax = attributes.get_text("TransferSyntaxUID")
    if not transfer_syntax:  # A file without meta information is little-endian and uncompressed.
        is_implicit = all(element.VR is None for element in dataset.values() if element.is_raw)
        transfer_syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    integer_kind = "i" if attributes.get_integer("PixelRepresentation") else "u"
    bits_allocated = attributes.get_integer("BitsAllocated")
    is_palette = attributes.get_text("PhotometricInterpretation") == "PALETTE COLOR"
    is_segmentation = attributes.get_text("Modality") == "SEG"  # The palette of a label map is for display only.
    return PixelData(
        path=path,
        offset=offset,
        length=length,
        transfer_syntax=uid.UID(transfer_syntax, config.IGNORE),
        shape=(
            attributes.get_integer("NumberOfFrames") or 1,
            attributes.get_integer("Rows"),
            attributes.get_integer("Columns"),
        ),
        kind="f" if tag in _FLOAT_PIXEL_DATA_TAGS else integer_kind,
        bits_allocated=bits_allocated,
        bits_stored=min(attributes.get_integer("BitsStored") or bits_allocated, bits_allocated),
        is_colour=attributes.get_integer("SamplesPerPixel") > 1 or (is_palette and not is_segmentation),
    )


def _read_instances(paths: list[Path]) -> list[Instance]:
    """Read the header of each DICOM file among ``paths``. A file that only has the name of one counts as damaged."""
    instances = []
    for path in paths:
        if path.is_file() and is_dicom_file(path):
            instances.append(read_instance(path))
        elif path.suffix.lower() in DICOM_SUFFIXES or is_empty_numbered_file(path):
            instances.append(Instance(path, problem=_TRUNCATED))
    return instances


def _list_files(directory: Path) -> list[Path]:
    """List the files under ``directory``, without hidden ones such as macOS resource forks."""
    listings = os.walk(directory, onerror=_raise_error)
    return sorted(Path(parent, name) for parent, _, file_names in listings for name in file_names if name[0] != ".")


def _raise_error(error: OSError) -> None:
    raise error


def _list_choices(series: dict[str, list[Instance]]) -> list[Choice[list[Instance]]]:
    """List each series under its number if that is unique, or else under its UID."""
    number_counts = Counter(instances[0].series_number for instances in series.values())
    choices = []
    for key, instances in sorted(series.items(), key=lambda item: item[1][0].series_number.zfill(12)):
        first = instances[0]
        aliases = [first.series_number, key, first.series_uid, first.series_description, first.modality]
        if number_counts[first.series_number] > 1 or not first.series_number:
            aliases.insert(0, key)
        description = f"{first.modality} {first.series_description!r}, {len(instances)} file(s)"
        choices.append(Choice(instances, aliases, description))
    return choices


def _validate_instances(instances: list[Instance], source: InputPath) -> None:
    for instance in instances:
        if instance.problem:
            raise InputError(
                f"A DICOM file of the {source.name} ({instance.path}) {instance.problem}. Export the series "
                "again, or convert it to NIfTI."
            )


def _get_identity(instance: Instance) -> str:
    frame_keys = [
        (frame.instance_number, frame.position.tolist(), frame.acquisition_time, frame.trigger_time, frame.echo_time)
        for frame in instance.frames[:1]
    ]
    return f"{instance.sop_uid or instance.path} {frame_keys}"
