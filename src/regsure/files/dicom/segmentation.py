"""DICOM Segmentation (SEG) objects: binary, fractional and label map."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pydicom
import SimpleITK as sitk

from ...images.grid import Grid, build_homogeneous_matrix
from ..limits import check_voxel_count
from ..paths import InputPath
from ..segments import Segment, set_segment_metadata
from .attributes import Attributes, get_items, translate_parsing_errors
from .frames import Frame
from .instances import Instance
from .layers import pack_layers, select_segment_names
from .pixels import PixelReader
from .sorting import group_by_position, group_by_stack
from .volumes import MAX_POSITION_ERROR, MIN_GAP_RATIO, get_nominal_spacing


def read_segmentation(instance: Instance, source: InputPath) -> sitk.Image:
    """Read a SEG as a segmentation image with named segments. See ``files.segments``.

    The grid spans the stored frames. Slices that the file omits are empty.
    """
    with translate_parsing_errors(source, "SEG"):
        dataset = pydicom.dcmread(instance.path, stop_before_pixels=True, force=True)
        names = {int(item.SegmentNumber): _get_segment_name(item) for item in dataset.SegmentSequence}
    attributes = Attributes(dataset)
    segmentation_type = attributes.get_text("SegmentationType")
    if segmentation_type == "LABELMAP":
        names.pop(attributes.get_integer("PixelPaddingValue"), None)  # The background has a segment of its own.
    elif unknown_numbers := {frame.segment_number for frame in instance.frames} - set(names):
        raise source.build_error(
            f"is a DICOM SEG with frames of the undefined segment {min(unknown_numbers)}. Export it again."
        )
    if not names:
        raise source.build_error("is a DICOM SEG without segments. Choose one that has some.")
    names = select_segment_names(names, source)
    grid, slice_indices = _locate_frames(instance.frames, source)
    frames_by_segment: dict[int, dict[int, Frame]] = defaultdict(dict)
    for frame, index in zip(instance.frames, slice_indices, strict=True):
        segment_number = 0 if segmentation_type == "LABELMAP" else frame.segment_number
        if frames_by_segment[segment_number].setdefault(index, frame) is not frame:
            raise source.build_error(
                "is a DICOM SEG with several frames of one segment at one position, as for a time series or a "
                "projection. Export one volume."
            )
    pixel_reader = PixelReader(source.name)

    def read_slices(segment_number: int) -> dict[int, np.ndarray]:
        frames = frames_by_segment[segment_number]
        return {index: pixel_reader.read_frame(frame.pixel_data, frame.index) for index, frame in frames.items()}

    if segmentation_type == "LABELMAP":
        label_slices = read_slices(0)
        masks = ({index: values == number for index, values in label_slices.items()} for number in names)
        return pack_layers(names, masks, grid, source)
    if segmentation_type == "FRACTIONAL":
        maximum = attributes.get_integer("MaximumFractionalValue") or 255
        stored_slices = (values for number in names for values in read_slices(number).values())
        if any(((values > 0) & (values < maximum)).any() for values in stored_slices):
            check_voxel_count(grid.size * len(names), f"{source.name} ({source.path})")
            return _stack_probabilities(names, [read_slices(number) for number in names], maximum, grid)
    masks = ({index: values > 0 for index, values in read_slices(number).items()} for number in names)
    return pack_layers(names, masks, grid, source)


def _get_segment_name(item: pydicom.Dataset) -> str:
    type_names = [code.get("CodeMeaning") for code in get_items(item, "SegmentedPropertyTypeCodeSequence")]
    return next((str(name) for name in (item.get("SegmentLabel"), *type_names) if name), "")


def _locate_frames(frames: Sequence[Frame], source: InputPath) -> tuple[Grid, list[int]]:
    """Return a grid that has a slice at every frame's position, and each frame's slice index."""
    first_frame = frames[0]
    if len(group_by_stack(frames)) > 1:
        raise source.build_error("is a DICOM SEG whose frames are not parallel. Export it as a label volume.")
    planes = np.array([group[0].position for group in group_by_position(frames)])
    depths = (planes - planes[0]) @ first_frame.normal
    step = first_frame.normal * get_nominal_spacing(first_frame)
    if len(planes) > 1:
        distances = np.diff(depths)
        # Counting gap by gap keeps the rounding error of a stated spacing from accumulating.
        step = (planes[-1] - planes[0]) / np.rint(distances / _estimate_slice_spacing(distances, first_frame)).sum()
    to_physical = build_homogeneous_matrix(np.column_stack([step, *first_frame.steps]), planes[0])
    positions = np.array([frame.position for frame in frames])
    indices = Grid((1, *first_frame.shape), to_physical).compute_indices(positions.T)
    slice_indices = np.rint(indices[0]).astype(int)
    indices[0] -= slice_indices
    if np.abs(indices).max() > MAX_POSITION_ERROR:
        raise source.build_error(
            "is a DICOM SEG whose frames do not lie on one regular grid. Export it as a label volume."
        )
    return Grid((int(slice_indices.max()) + 1, *first_frame.shape), to_physical), slice_indices.tolist()


def _estimate_slice_spacing(distances: np.ndarray, frame: Frame) -> float:
    """Estimate the spacing of the segmented image, in mm, from the ``distances`` between the stored slices.

    Empty slices may be omitted, so every distance can be a multiple of the spacing. The stated spacing is not always
    reliable either: it may be absent or a writer's default.
    """
    smallest_distance = float(distances.min())
    if abs(smallest_distance - frame.thickness) <= MAX_POSITION_ERROR * smallest_distance:
        return smallest_distance
    if _divides_distances(abs(frame.slice_spacing), distances):
        return abs(frame.slice_spacing)
    is_repeated = np.count_nonzero(distances < MIN_GAP_RATIO * smallest_distance) > 1
    return frame.thickness if _divides_distances(frame.thickness, distances) and not is_repeated else smallest_distance


def _divides_distances(spacing: float, distances: np.ndarray) -> bool:
    if not spacing > 0:  # Also true for NaN.
        return False
    step_counts = distances / spacing
    return bool(np.abs(step_counts - np.rint(step_counts).clip(min=1)).max() <= MAX_POSITION_ERROR)


def _stack_probabilities(
    names: Mapping[int, str], segment_slices: Sequence[Mapping[int, np.ndarray]], maximum: int, grid: Grid
) -> sitk.Image:
    probabilities = np.zeros((*grid.shape, len(names)), np.float32)
    for layer, slices in enumerate(segment_slices):
        for index, values in slices.items():
            probabilities[index, ..., layer] = np.minimum(values / maximum, 1)
    image = grid.create_image(probabilities if len(names) > 1 else probabilities[..., 0])
    return set_segment_metadata(image, [Segment(name, layer, 1) for layer, name in enumerate(names.values())])
