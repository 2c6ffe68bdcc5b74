"""DICOM RT Structure Set (RTSTRUCT) objects, rasterised to label maps."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.dataelem import RawDataElement

from ...images.grid import Grid, build_homogeneous_matrix
from ..limits import check_voxel_count
from ..paths import InputPath
from .attributes import Attributes, get_items, translate_parsing_errors
from .instances import Instance
from .layers import SliceMasks, pack_layers, select_segment_names
from .pixels import UNDEFINED_LENGTH
from .volumes import find_isolated_gaps

logger = logging.getLogger(__name__)

PLANE_TOLERANCE_MM = 0.15  # Contours that are closer share a plane. Some planning systems round to 0.1 mm.
# Without an image grid, the pixel spacing is the finest of these that gives at most MAX_RASTER_LENGTH pixels. Each is
# a multiple of the previous one, so the rasters of two structure sets are aligned.
PIXEL_SPACINGS_MM = (0.25, 0.5, 1.0, 2.0, 4.0)
MAX_RASTER_LENGTH = 640
_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


def read_structure_set(instance: Instance, source: InputPath, image_grid: Grid | None) -> sitk.Image:
    """Rasterise the closed contours of each ROI as a named segment. See ``files.segments``.

    A voxel belongs to an ROI if its centre is inside an odd number of the ROI's contours in the nearest contour plane,
    so an inner contour is a hole. ROIs of points or open lines are left out.

    Parameters
    ----------
    instance : Instance
    source : InputPath
        Its ``segment`` selector is applied.
    image_grid : Grid or None
        If its slices are parallel to the contours, the output's voxels coincide with its voxels. The output's extent
        is always that of the contours.
    """
    with translate_parsing_errors(source, "RTSTRUCT"):
        names, contours_by_roi = _read_contours(pydicom.dcmread(instance.path, force=True))
    all_contours = [contour for contours in contours_by_roi.values() for contour in contours]
    if not all_contours:
        raise source.build_error("is a DICOM RTSTRUCT without closed contours. Choose one that outlines a structure.")
    names = select_segment_names(names, source)
    axes = _compute_contour_axes(all_contours, source)
    plane_depths = np.sort([contour.mean(axis=0) @ axes[0] for contour in all_contours])
    plane_depths = plane_depths[np.diff(plane_depths, prepend=-np.inf) > PLANE_TOLERANCE_MM]

    selected_contours = [contour for number in names for contour in contours_by_roi[number]]
    points = np.concatenate(selected_contours or all_contours)
    lattice = _align_with_image(image_grid, axes[0], plane_depths)
    if lattice is None:
        if len(plane_depths) < 2:
            raise source.build_error(
                "is a DICOM RTSTRUCT with contours in one plane only, so its slice thickness is unknown. Give the "
                "image that it was drawn on as the reference, or export it as a label map."
            )
        lattice = _build_lattice(axes, plane_depths, points)
    slab_bounds = _compute_slab_bounds(plane_depths, lattice.spacing[0])
    indices = lattice.compute_indices(points.T)
    margins = np.array([np.ceil(np.diff(slab_bounds).max() / 2 / lattice.spacing[0]), 1, 1])
    start = np.floor(indices.min(axis=1) + 1e-3) - margins
    grid = lattice.regrid(np.ceil(indices.max(axis=1) - 1e-3) + margins - start + 1, start, 1.0)
    check_voxel_count(grid.size, f"{source.name} ({source.path})")
    logger.debug("Rasterising %d ROIs of the %s at %s mm", len(names), source.name, grid.spacing[::-1].round(3))

    slice_depths = axes[0] @ grid.to_physical[:3, 3] + (axes[0] @ grid.to_physical[:3, 0]) * np.arange(grid.shape[0])
    slices_by_plane = [np.flatnonzero((slice_depths > low) & (slice_depths <= high)) for low, high in slab_bounds]

    def rasterise_roi(number: int) -> SliceMasks:
        polygons_by_plane = defaultdict(list)
        for contour in contours_by_roi[number]:
            plane_index = int(np.abs(plane_depths - contour.mean(axis=0) @ axes[0]).argmin())
            polygons_by_plane[plane_index].append(grid.compute_indices(contour.T)[1:].T)
        masks: dict[int, np.ndarray] = {}
        for plane_index, polygons in polygons_by_plane.items():
            masks |= dict.fromkeys(slices_by_plane[plane_index].tolist(), fill_polygons(polygons, grid.shape[1:]))
        return masks

    return pack_layers(names, map(rasterise_roi, names), grid, source)


def fill_polygons(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Return which pixel centres are inside an odd number of polygons.

    Each polygon has shape ``(n, 2)``, in continuous ``(row, column)`` indices within ``shape``. A centre on an edge
    is inside only on the polygon's low side, so polygons that share an edge do not overlap.
    """
    starts = np.concatenate(polygons).round(6)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]).round(6)
    first_rows = np.ceil(np.minimum(starts[:, 0], ends[:, 0])).astype(int)
    row_counts = np.ceil(np.maximum(starts[:, 0], ends[:, 0])).astype(int) - first_rows
    edges = np.repeat(np.arange(len(starts)), row_counts)
    rows = first_rows[edges] + np.arange(len(edges)) - (np.cumsum(row_counts) - row_counts)[edges]
    offsets = (ends - starts)[edges]
    columns = starts[edges, 1] + (rows - starts[edges, 0]) * offsets[:, 1] / offsets[:, 0]
    crossings = np.zeros(shape, bool)
    np.logical_xor.at(crossings, (rows, np.ceil(columns).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)


def _read_contours(dataset: pydicom.Dataset) -> tuple[dict[int, str], dict[int, list[np.ndarray]]]:
    """Return the names and the closed contours, each ``(n, 3)`` in LPS mm, by ROI number."""
    names = {int(item.ROINumber): str(item.get("ROIName") or "") for item in dataset.StructureSetROISequence}
    contours_by_roi: dict[int, list[np.ndarray]] = {number: [] for number in names}
    for element in dataset.values():
        if isinstance(element, RawDataElement) and len(element.value or b"") < element.length < UNDEFINED_LENGTH:
            raise EOFError("the file ends inside an element")
    for roi_item in dataset.ROIContourSequence:
        number = int(roi_item.ReferencedROINumber)
        contour_items = list(map(Attributes, get_items(roi_item, "ContourSequence")))
        closed_items = [
            item for item in contour_items if item.get_text("ContourGeometricType") in _CLOSED_CONTOUR_TYPES
        ]
        if contour_items and not closed_items:
            names.pop(number, None)
        for item in closed_items:
            points = np.reshape(item.get_numbers("ContourData"), (item.get_integer("NumberOfContourPoints", -1), 3))
            if len(points) >= 3:
                contours_by_roi[number].append(points)
    return names, contours_by_roi


def _compute_contour_axes(contours: Sequence[np.ndarray], source: InputPath) -> np.ndarray:
    """Return the contours' common normal and two in-plane directions, as the rows of a 3×3 matrix."""
    offsets = np.concatenate([contour - contour.mean(axis=0) for contour in contours])
    normal = np.linalg.eigh(offsets.T @ offsets).eigenvectors[:, 0]
    if np.abs(offsets @ normal).max() > PLANE_TOLERANCE_MM:
        raise source.build_error("is a DICOM RTSTRUCT whose contours are not parallel. Export it as a label map.")
    normal = normal * np.sign(normal[np.abs(normal).argmax()])
    column_direction = np.eye(3)[1 if np.abs(normal).argmax() == 0 else 0]
    column_direction -= (column_direction @ normal) * normal
    column_direction /= np.linalg.norm(column_direction)
    return np.array([normal, np.cross(normal, column_direction), column_direction])


def _align_with_image(image_grid: Grid | None, normal: np.ndarray, plane_depths: np.ndarray) -> Grid | None:
    """Return ``image_grid`` with its slice axis first, if each contour plane is one of its slices."""
    if image_grid is None or image_grid.dimension != 3:
        return None
    alignments = np.abs(normal @ image_grid.axes)
    order = [int(alignments.argmax()), *np.delete(np.arange(3), alignments.argmax())]
    to_physical = image_grid.to_physical[:, [*order, 3]]
    slice_step = normal @ to_physical[:3, 0]
    slice_indices = (plane_depths - normal @ to_physical[:3, 3]) / slice_step
    plane_error = np.abs((slice_indices - np.rint(slice_indices)) * slice_step).max()
    is_parallel = alignments[order[1:]].max() < 1e-3
    return Grid((1, 1, 1), to_physical) if is_parallel and plane_error <= PLANE_TOLERANCE_MM else None


def _build_lattice(axes: np.ndarray, plane_depths: np.ndarray, points: np.ndarray) -> Grid:
    """Return a one-voxel grid with a slice in the first contour plane, at the smallest distance between planes."""
    extent = np.ptp(points @ axes[1:].T, axis=0).max()
    pixel_spacing = next(
        (step for step in PIXEL_SPACINGS_MM if extent / step <= MAX_RASTER_LENGTH), PIXEL_SPACINGS_MM[-1]
    )
    distances = np.diff(plane_depths)
    typical_distance = distances[distances <= distances.min() + 2 * PLANE_TOLERANCE_MM].mean()
    slice_spacing = distances.sum() / np.rint(distances / typical_distance).sum()
    steps = axes.T * [slice_spacing, pixel_spacing, pixel_spacing]
    return Grid(
        (1, 1, 1), build_homogeneous_matrix(steps, axes.T @ [plane_depths[0], pixel_spacing / 2, pixel_spacing / 2])
    )


def _compute_slab_bounds(plane_depths: np.ndarray, slice_spacing: float) -> np.ndarray:
    """Return the range of depths, shape ``(plane_count, 2)``, that each contour plane represents.

    A slab reaches halfway to the next plane. Where there is none, or a gap separates two structures, it is as thick on
    that side as on the other.
    """
    half_distances = np.diff(plane_depths) / 2
    half_distances[find_isolated_gaps(half_distances)] = np.nan
    if len(plane_depths) == 2:  # Two planes may be neighbours or two structures.
        half_distances[:] = slice_spacing / 2
    below, above = np.append(np.nan, half_distances), np.append(half_distances, np.nan)
    below, above = (np.where(np.isnan(side), other, side) for side, other in ((below, above), (above, below)))
    half_widths = np.nan_to_num([-below, above], nan=0.0)
    half_widths[:, np.isnan(below)] = [[-slice_spacing / 2], [slice_spacing / 2]]
    return (plane_depths + half_widths + 1e-3 * slice_spacing).T  # The offset keeps ties off the bounds.
