"""What a report asks the viewer to show. Every image can be on its own grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ...core.verdict import Finding, Verdict
from ...images.grid import Grid


@dataclass(frozen=True)
class PlacedImage:
    """An image and the transform from fixed points to its points, or functions that load them when they are shown."""

    source: sitk.Image | Callable[[], sitk.Image]
    transform: sitk.Transform | Callable[[], sitk.Transform] | None = None

    def load_image(self) -> sitk.Image:
        return self.source() if callable(self.source) else self.source

    def load_transform(self, dimension: int) -> sitk.Transform:
        if self.transform is None:
            return sitk.Transform(dimension, sitk.sitkIdentity)
        return self.transform() if callable(self.transform) else self.transform


@dataclass(frozen=True)
class ViewerFrame:
    """The moving image, a frame of a series or a member of a group, after and optionally before registration.

    ``verdict`` and ``caption`` are shown in a gallery.
    """

    name: str
    after: PlacedImage
    before: PlacedImage | None = None
    verdict: Verdict = Verdict.OK
    caption: str = ""


@dataclass(frozen=True)
class ViewerMap:
    """A scalar map in fixed space, drawn in colour over the foreground.

    Attributes
    ----------
    legend : str
        The quantity and its unit.
    image : SimpleITK.Image
        The values.
    limits : tuple of float, optional
        The range of the colour scale. By default, from 0 to the 99th percentile in the foreground.
    marks_maximum : bool
        Whether its largest value in the foreground is the worst location, to which a button moves the cursor.
    is_sparse : bool
        Whether it is drawn where it is positive, instead of over the foreground.
    """

    legend: str
    image: sitk.Image
    limits: tuple[float, float] | None = None
    marks_maximum: bool = False
    is_sparse: bool = False


@dataclass(frozen=True)
class ViewerLabels:
    """A label map whose outlines are drawn: in one colour or, given ``label_names`` by value, in one for each."""

    name: str
    labels: PlacedImage
    label_names: Mapping[int, str] | None = None


@dataclass(frozen=True, eq=False)
class ViewerMarker:
    """A button that moves the cursor to ``point`` (LPS mm), or shows frame ``frame_index``, or both.

    With neither, it moves the cursor to the worst location: the maximum of the first map that marks its maximum.
    """

    text: str
    point: np.ndarray | None = None
    frame_index: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ViewerContent:
    """Everything that one viewer shows.

    Attributes
    ----------
    fixed : SimpleITK.Image
        The scalar image that defines the space: the fixed image, the template or the mean frame.
    frames : sequence of ViewerFrame
        The images to compare with it.
    maps, labels, markers : sequence
        What is drawn over the images, and the locations to which the cursor can jump.
    fixed_range : tuple of float, optional
        The values of ``fixed`` that are black and white. By default they follow its histogram.
    region : Grid, optional
        The part of ``fixed`` to show. By default, the bounding box of its foreground.
    centre : ndarray, shape (d,), optional
        The first position of the cursor, in LPS mm. By default, the centre of the region.
    risk_order : sequence of int, optional
        The indices of the frames by decreasing risk. With it, the viewer has a gallery and keeps the riskiest frames.
    is_series : bool
        Whether the frames are a time series. They then share one intensity window and are shown unblended.
    fixed_name, moving_name : str
        What the controls call ``fixed`` and a frame.
    before_name : str
        What the controls call the stage before registration.
    """

    fixed: sitk.Image
    frames: Sequence[ViewerFrame] = ()
    maps: Sequence[ViewerMap] = ()
    labels: Sequence[ViewerLabels] = ()
    markers: Sequence[ViewerMarker] = ()
    fixed_range: tuple[float, float] | None = None
    region: Grid | None = None
    centre: np.ndarray | None = None
    risk_order: Sequence[int] = ()
    is_series: bool = False
    fixed_name: str = "fixed image"
    moving_name: str = "moving image"
    before_name: str = "before"


def mark_findings(findings: Sequence[Finding]) -> list[ViewerMarker]:
    """Create a marker for each finding that lowers the verdict, or whose values give a point or a frame."""
    markers = []
    for finding in findings:
        coordinates = [float(finding.values[key]) for key in ("x_mm", "y_mm", "z_mm") if key in finding.values]
        frame_index = finding.values.get("frame", finding.values.get("member_index"))
        point = np.array(coordinates) if coordinates else None
        if finding.severity == Verdict.OK and point is None and frame_index is None:
            continue
        markers.append(ViewerMarker(finding.message, point, None if frame_index is None else int(frame_index)))
    return markers
