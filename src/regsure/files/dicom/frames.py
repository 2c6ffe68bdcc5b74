"""Describe each 2D frame of a DICOM instance: its geometry, rescale and time.

Single-frame images, enhanced multi-frame images, mosaics, dose grids and cine loops all become lists of ``Frame``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from pydicom import Dataset

from .attributes import Attributes, get_items, parse_timestamp
from .mosaics import locate_tiles
from .pixels import PixelData

_FUNCTIONAL_GROUPS = (
    *("PixelMeasuresSequence", "PlanePositionSequence", "PlaneOrientationSequence", "FrameContentSequence"),
    *("PlanePositionVolumeSequence", "PlaneOrientationVolumeSequence", "PixelValueTransformationSequence"),
    *("MREchoSequence", "MRImageFrameTypeSequence", "CardiacSynchronizationSequence", "TemporalPositionSequence"),
    "SegmentIdentificationSequence",
)
_SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing")
# Values of ImageType and FrameType that tell apart images reconstructed from one acquisition.
_IMAGE_TYPES = {
    **dict.fromkeys(("M", "MAGNITUDE"), "magnitude"),
    **dict.fromkeys(("P", "PHASE"), "phase"),
    **dict.fromkeys(("R", "REAL"), "real"),
    **dict.fromkeys(("I", "IMAGINARY"), "imaginary"),
    **dict.fromkeys(("W", "WATER"), "water"),
    **dict.fromkeys(("F", "FAT"), "fat"),
    **dict.fromkeys(("IP", "IN_PHASE"), "in-phase"),
    **dict.fromkeys(("OP", "OUT_OF_PHASE", "OUT_PHASE", "OPP_PHASE"), "opposed-phase"),
}
_GE_IMAGE_TYPE_TAG = 0x0043102F
_GE_IMAGE_TYPES = {1: "phase", 2: "real", 3: "imaginary"}
_ULTRASOUND_2D_FORMAT, _ULTRASOUND_CENTIMETRES = 1, 3  # Codes from PS3.3, C.8.5.5.1.


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One slice at one time. A number that the instance does not give is NaN.

    Attributes
    ----------
    pixel_data, index, region
        The instance's pixel data, the frame's index in it, and the rows and columns that the slice occupies.
    position : ndarray, shape (3,)
        The centre of the first voxel, in LPS mm.
    orientation : tuple of 6 floats
        The directions of increasing column index and increasing row index.
    spacing : tuple of 2 floats
        The distance between rows and between columns, in mm.
    thickness, slice_spacing : float
        The nominal SliceThickness and SpacingBetweenSlices, in mm.
    slope, intercept : float
        The rescale from stored values to real values.
    image_type : str
        ``"magnitude"``, ``"phase"``, ``"water"`` and so on.
    echo_time : float
        In ms.
    temporal_index : float
        The stated position in the time series.
    relative_time, acquisition_time, trigger_time : float
        In seconds since the start of the series, since 2000, and since the R wave.
    instance_number : int
    dimension_index : tuple of floats
        DimensionIndexValues of an enhanced frame.
    segment_number : int
        The segment that a frame of a SEG belongs to, or 0.
    """

    pixel_data: PixelData
    index: int
    region: tuple[slice, slice]
    position: np.ndarray
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    thickness: float
    slice_spacing: float
    slope: float
    intercept: float
    image_type: str
    echo_time: float
    temporal_index: float
    relative_time: float
    acquisition_time: float
    trigger_time: float
    instance_number: int
    dimension_index: tuple[float, ...]
    segment_number: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The slice's row count and column count."""
        return tuple(axis.stop - axis.start for axis in self.region)

    @property
    def steps(self) -> np.ndarray:
        """The offsets to the next row and to the next column, shape (2, 3), in LPS mm."""
        directions = np.reshape(self.orientation, (2, 3))[::-1]
        return directions * (np.array(self.spacing) / np.linalg.norm(directions, axis=1))[:, None]

    @property
    def normal(self) -> np.ndarray:
        """The unit normal that makes the axes (column, row, slice) right-handed."""
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return normal / np.linalg.norm(normal)


def describe_frames(dataset: Dataset, attributes: Attributes, pixel_data: PixelData) -> list[Frame]:
    """Describe every slice of an instance. Raise ``ValueError`` if its geometry is incomplete or unsupported."""
    frame_count = pixel_data.shape[0]
    if frame_count > 1 and attributes.get_integer("TotalPixelMatrixColumns"):
        raise ValueError("it is a tiled whole-slide image")
    frame_items = get_items(dataset, "PerFrameFunctionalGroupsSequence")
    shared_items = get_items(dataset, "SharedFunctionalGroupsSequence")
    if frame_items or shared_items:
        attributes = Attributes(attributes, *_get_functional_groups(shared_items))
    if frame_items:
        if len(frame_items) != frame_count:
            raise ValueError(f"it has {frame_count} frames but functional groups for {len(frame_items)}")
        return [
            _describe_frame(dataset, Attributes(attributes, *_get_functional_groups([item])), pixel_data, index)
            for index, item in enumerate(frame_items)
        ]
    # Nuclear medicine images keep their position and orientation with the detector.
    attributes = Attributes(*get_items(dataset, "DetectorInformationSequence")[:1], attributes)
    frame = _describe_frame(dataset, attributes, pixel_data, 0)
    if frame_count > 1:
        return _repeat_frame(frame, attributes, frame_count)
    tiles = locate_tiles(dataset, attributes, frame)
    return (
        [frame] if tiles is None else [replace(frame, region=region, position=position) for region, position in tiles]
    )


def _get_functional_groups(items: list[Dataset]) -> list[Dataset]:
    return [group for item in items for keyword in _FUNCTIONAL_GROUPS for group in get_items(item, keyword)[:1]]


def _describe_frame(dataset: Dataset, attributes: Attributes, pixel_data: PixelData, index: int) -> Frame:
    position = attributes.get_numbers("ImagePositionPatient") or attributes.get_numbers("ImagePositionVolume")
    orientation = attributes.get_numbers("ImageOrientationPatient") or attributes.get_numbers("ImageOrientationVolume")
    if not any(orientation):  # Projections and ultrasound have none.
        orientation = (1, 0, 0, 0, 1, 0)
    if len(position) not in (0, 3) or len(orientation) != 6 or not _is_orthonormal(orientation):
        raise ValueError(f"its position {position} or orientation {orientation} is invalid")
    timestamp = attributes.get_text("FrameAcquisitionDateTime") or attributes.get_text("AcquisitionDateTime")
    if attributes.get_text("AcquisitionTime") and not attributes.get_text("FrameAcquisitionDateTime"):
        acquisition_time = parse_timestamp(
            attributes.get_text("AcquisitionDate"), attributes.get_text("AcquisitionTime")
        )
    else:
        acquisition_time = parse_timestamp(timestamp[:8], timestamp[8:])
    reference_time = attributes.get_number("FrameReferenceTime") / 1000
    return Frame(
        pixel_data=pixel_data,
        index=index,
        region=(slice(0, pixel_data.shape[1]), slice(0, pixel_data.shape[2])),
        position=np.array(position or (0.0, 0.0, 0.0)),
        orientation=orientation,
        spacing=_get_pixel_spacing(dataset, attributes),
        thickness=attributes.get_number("SliceThickness"),
        slice_spacing=attributes.get_number("SpacingBetweenSlices"),
        slope=attributes.get_number("DoseGridScaling", "RescaleSlope", default=1.0) or 1.0,
        intercept=attributes.get_number("RescaleIntercept", default=0.0),
        image_type=_get_image_type(dataset, attributes),
        echo_time=attributes.get_number("EffectiveEchoTime", "EchoTime"),
        temporal_index=attributes.get_number("TemporalPositionIndex", "TemporalPositionIdentifier"),
        relative_time=attributes.get_number("TemporalPositionTimeOffset", default=reference_time),
        acquisition_time=acquisition_time,
        trigger_time=attributes.get_number("NominalCardiacTriggerDelayTime", "TriggerTime") / 1000,
        instance_number=attributes.get_integer("InstanceNumber"),
        dimension_index=attributes.get_numbers("DimensionIndexValues"),
        segment_number=attributes.get_integer("ReferencedSegmentNumber"),
    )


def _is_orthonormal(orientation: tuple[float, ...]) -> bool:
    """The tolerance admits direction cosines that were rounded to two decimals."""
    row, column = orientation[:3], orientation[3:]
    return max(abs(math.hypot(*row) - 1), abs(math.hypot(*column) - 1), abs(math.sumprod(row, column))) < 0.05


def _get_pixel_spacing(dataset: Dataset, attributes: Attributes) -> tuple[float, ...]:
    """Return the row and column spacing in mm. An uncalibrated image has a column spacing of 1."""
    for keyword in _SPACING_KEYWORDS:
        spacing = attributes.get_numbers(keyword)
        if len(spacing) == 2 and min(spacing) > 0:
            return spacing
    region_spacings = set()
    for region in map(Attributes, get_items(dataset, "SequenceOfUltrasoundRegions")):
        units = {region.get_integer("PhysicalUnitsXDirection"), region.get_integer("PhysicalUnitsYDirection")}
        spacing = tuple(round(10 * abs(region.get_number(f"PhysicalDelta{axis}", default=0)), 9) for axis in "YX")
        is_image_region = region.get_integer("RegionSpatialFormat") == _ULTRASOUND_2D_FORMAT
        if is_image_region and units == {_ULTRASOUND_CENTIMETRES} and min(spacing) > 0:
            region_spacings.add(spacing)
    if len(region_spacings) > 1:
        raise ValueError(f"its ultrasound regions have different pixel spacings, {sorted(region_spacings)} mm")
    if region_spacings:
        return region_spacings.pop()
    aspect_ratio = attributes.get_numbers("PixelAspectRatio")
    return (aspect_ratio[0] / aspect_ratio[1], 1.0) if len(aspect_ratio) == 2 and min(aspect_ratio) > 0 else (1.0, 1.0)


def _get_image_type(dataset: Dataset, attributes: Attributes) -> str:
    if attributes.get_text("Manufacturer").startswith("GE") and _GE_IMAGE_TYPE_TAG in dataset:
        code = dataset[_GE_IMAGE_TYPE_TAG].value
        if isinstance(code, int) and code in _GE_IMAGE_TYPES:
            return _GE_IMAGE_TYPES[code]
    values = [
        attributes.get_text("ComplexImageComponent"),
        *(attributes.get_text("FrameType") or attributes.get_text("ImageType")).split("\\")[2:],
    ]
    image_types = [_IMAGE_TYPES[value] for value in values if value in _IMAGE_TYPES]
    return next((image_type for image_type in image_types if image_type != "magnitude"), "magnitude")


def _repeat_frame(first_frame: Frame, attributes: Attributes, frame_count: int) -> list[Frame]:
    """Describe a multi-frame instance without per-frame functional groups: a volume, or else a time series."""
    offsets: np.ndarray = np.zeros(frame_count)
    times: np.ndarray = np.full(frame_count, math.nan)
    if dose_offsets := attributes.get_numbers("GridFrameOffsetVector"):
        # The offsets start at 0, or are absolute z coordinates that start at the first frame's (PS3.3, C.8.8.3.2).
        offsets = np.array(dose_offsets) - dose_offsets[0]
        # The planes sample a continuous field, so a large distance between two of them is not a missing slice.
        first_frame = replace(first_frame, thickness=float(np.ptp(offsets)))
    elif attributes.get_text("Modality") == "RTDOSE":
        raise ValueError("it is an RTDOSE without the GridFrameOffsetVector that gives the positions of its planes")
    elif intervals := attributes.get_numbers("FrameTimeVector"):
        times = np.cumsum(intervals) / 1000
    elif intervals := attributes.get_numbers("FrameTime"):
        times = np.arange(frame_count) * intervals[0] / 1000
    elif slice_numbers := attributes.get_numbers("SliceVector"):
        offsets = (np.array(slice_numbers) - 1) * attributes.get_number(
            "SpacingBetweenSlices", "SliceThickness", default=1
        )
    elif locations := attributes.get_numbers("SliceLocationVector"):
        offsets = np.array(locations) - locations[0]
    elif not math.isnan(first_frame.slice_spacing):
        offsets = np.arange(frame_count) * first_frame.slice_spacing
    if min(len(offsets), len(times)) < frame_count:
        raise ValueError(f"it has {frame_count} frames but offsets or times for {min(len(offsets), len(times))}")
    positions = first_frame.position + np.outer(offsets, first_frame.normal)
    return [
        replace(first_frame, index=index, position=positions[index], relative_time=float(times[index]))
        for index in range(frame_count)
    ]
