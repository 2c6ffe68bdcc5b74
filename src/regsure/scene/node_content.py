"""The contents of the nodes that show a result. They refer to no MRML object, so a worker process can build them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.table import Table
from ..images.grid import RAS_TO_LPS, Grid
from ..images.pyramid import limit_grid_size
from ..transforms.matrices import extract_matrix
from .field_sampling import sample_ras_displacements

REPORT_KEY = "report"

type Lazy[Value] = Value | Callable[[], Value]


@dataclass(frozen=True, eq=False)
class VolumeContent:
    """A scalar or colour image. With ``label_source_id``, a label map that takes that node's colour table."""

    image: sitk.Image
    label_source_id: str | None = None

    @property
    def node_class_name(self) -> str:
        """The MRML class that holds this content."""
        if self.label_source_id is not None:
            return "vtkMRMLLabelMapVolumeNode"
        return (
            "vtkMRMLVectorVolumeNode" if self.image.GetNumberOfComponentsPerPixel() > 1 else "vtkMRMLScalarVolumeNode"
        )


@dataclass(frozen=True, eq=False)
class ScalarMapContent:
    """An image of a quantity, shown in colour between ``limits`` with ``legend`` as the legend's title."""

    image: sitk.Image
    legend: str
    limits: tuple[float, float]
    transparent_minimum: bool = False


@dataclass(frozen=True, eq=False)
class SegmentLayer:
    """A label map in which the value ``index + 1`` is the segment ``names[index]``."""

    image: sitk.Image
    names: Sequence[str]


@dataclass(frozen=True, eq=False)
class SegmentationContent:
    """A segmentation. Segments of different layers can overlap."""

    layers: Sequence[SegmentLayer]


@dataclass(frozen=True, eq=False)
class TransformContent:
    """A transform from fixed to moving points, in RAS mm.

    Attributes
    ----------
    array : ndarray
        A matrix of shape (4, 4) or, with ``grid``, displacements of shape (k, j, i, 3).
    grid : Grid or None
        The LPS positions of the displacements.
    aligned_node_id : str or None
        The ID of the volume node that the transform aligns.
    verdict, finding_codes, description
        The transform's verdict, the codes of its findings, and the text for the node's description.
    """

    array: np.ndarray
    grid: Grid | None = None
    aligned_node_id: str | None = None
    verdict: str | None = None
    finding_codes: Sequence[str] = ()
    description: str = ""

    @property
    def node_class_name(self) -> str:
        """The MRML class that holds this content."""
        return "vtkMRMLLinearTransformNode" if self.grid is None else "vtkMRMLGridTransformNode"

    @classmethod
    def from_transform(cls, transform: sitk.Transform, grid: Grid | None = None) -> TransformContent:
        """Convert a linear transform to a matrix, and sample any other on ``grid``."""
        if transform.IsLinear():
            return cls(RAS_TO_LPS @ extract_matrix(transform) @ RAS_TO_LPS)
        if grid is None:
            raise ValueError("A non-linear transform needs a `grid` to be sampled on.")
        return cls.from_samples(transform, grid)

    @classmethod
    def from_samples(cls, transform: sitk.Transform, grid: Grid) -> TransformContent:
        """Sample a transform at every voxel of ``grid``, or on a coarser grid if that is very large.

        Slicer interpolates a field linearly until it is saved, and cubically after it is reloaded. The two agree at
        the field's grid points, so a field on the image's own grid resamples it identically before and after.
        """
        grid = limit_grid_size(grid)
        return cls(sample_ras_displacements(transform, grid), grid)


@dataclass(frozen=True, eq=False)
class EllipsoidsContent:
    """Ellipsoids in RAS mm: ``centres`` (n, 3), and ``semi_axes`` (n, 3, 3) as columns, before ``magnification``."""

    centres: np.ndarray
    semi_axes: np.ndarray
    magnification: float


@dataclass(frozen=True, eq=False)
class ChartContent:
    """A plot of columns of the table whose key is ``table_key``."""

    table_key: str
    x_column: str
    y_columns: Sequence[str]
    x_title: str
    y_title: str


@dataclass(frozen=True, eq=False)
class SequenceIndex:
    """The index of a sequence node, with one of ``values`` for each frame."""

    values: Sequence[str]
    name: str
    unit: str
    is_numeric: bool


@dataclass(frozen=True, eq=False)
class SequenceContent:
    """One volume or transform for each frame. All sequences of a result play in one browser."""

    items: Sequence[Lazy[VolumeContent | TransformContent]]
    index: SequenceIndex


type NodeContent = (
    VolumeContent
    | ScalarMapContent
    | SegmentationContent
    | TransformContent
    | EllipsoidsContent
    | Table
    | ChartContent
    | SequenceContent
    | str
)


@dataclass(frozen=True, eq=False)
class SceneOutput:
    """All that the scene shows of one result.

    Attributes
    ----------
    title : str
        The prefix of the nodes' names.
    contents : mapping of str to NodeContent
        The content of each node by key, the most important first. Large contents are callables, so that only one is
        in memory at a time.
    verdict, headline, notes
        The text of the panel's Result section.
    background_key, background_node_id : str or None
        The volume over which the others are shown: one of ``contents``, or else an input node.
    input_node_ids : sequence of str
        The input nodes. An output segment takes the colour of an input segment with the same name.
    """

    title: str
    contents: Mapping[str, Lazy[NodeContent]]
    verdict: str | None = None
    headline: str = ""
    notes: Sequence[str] = ()
    background_key: str | None = None
    background_node_id: str | None = None
    input_node_ids: Sequence[str] = ()


CONTENT_CLASSES = (
    VolumeContent,
    ScalarMapContent,
    SegmentLayer,
    SegmentationContent,
    TransformContent,
    EllipsoidsContent,
    ChartContent,
    SequenceIndex,
    SequenceContent,
    SceneOutput,
)
