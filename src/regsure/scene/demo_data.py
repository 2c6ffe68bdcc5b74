"""Adds simulated scans to a scene, so that each module can be tried without data."""

from __future__ import annotations

import numpy as np
import SimpleITK as sitk

from ..images.grid import RAS_TO_LPS, Grid
from ..phantoms.perfusion import simulate_perfusion_series
from ..phantoms.studies import simulate_pet_mr_study
from ..phantoms.warped_heads import WarpedHeads, simulate_warped_heads
from ..transforms.matrices import build_field_transform, map_points
from .node_content import SceneOutput, SegmentLayer, SequenceContent, SequenceIndex, VolumeContent
from .node_writer import ALIGNED_VOLUME_ROLE, KEY_ATTRIBUTE, write_nodes
from .nodes import Node, Scene, add_node, set_image, set_transform
from .segmentations import set_segments

_TARGETS = {"deep": (12.0, -12.0, 0.0), "frontal": (0.0, 66.0, 0.0), "parietal": (-44.0, 0.0, 34.0)}  # RAS mm.
_TISSUE_NAMES = ("fluid", "grey matter", "white matter")
_LOCAL_ERROR_MM = 12.0  # Four voxels.
_LOCAL_ERROR_SIGMA_MM = 20.0  # Wide enough that the error causes no fold.
_KIDNEY_SLICE_THICKNESS_MM = 8.0  # Typical of renal perfusion MR.


def add_mr_and_pet(scene: Scene) -> tuple[Node, Node, Node]:
    """Add a T1-weighted MR, a PET of the same head in another pose, and three target points."""
    mr, pet, _ = simulate_pet_mr_study()
    return _add_volume(scene, mr, "Demo MR"), _add_volume(scene, pet, "Demo PET"), add_targets(scene)


def add_targets(scene: Scene) -> Node:
    """Add three target points inside the simulated head."""
    targets = add_node(scene, "vtkMRMLMarkupsFiducialNode", "Demo targets")
    targets.CreateDefaultDisplayNodes()
    targets.GetDisplayNode().SetGlyphScale(1.0)  # Larger glyphs would hide the error ellipsoids.
    for label, position in _TARGETS.items():
        targets.AddControlPoint(position, label)
    return targets


def add_reader_segmentations(scene: Scene) -> tuple[Node, list[Node]]:
    """Add a head, and three segmentations of it that differ by 1 to 2 mm."""
    cohort = simulate_warped_heads(3, warp=1.2, pose=0.0)
    names = [f"Demo segmentation {letter}" for letter in "ABC"]
    segmentations = [_add_tissues(scene, image, name) for image, name in zip(cohort.labels, names, strict=True)]
    return _add_volume(scene, cohort.images[0], "Demo head"), segmentations


def add_heads(scene: Scene, head_count: int = 4, *, warp: float = 2.5) -> list[Node]:
    """Add heads that differ in pose and, by about ``warp`` mm, in shape."""
    return _add_cohort(scene, simulate_warped_heads(head_count, warp=warp))


def add_registered_heads(scene: Scene, head_count: int = 4) -> tuple[list[Node], list[Node], Node]:
    """Add heads, the true transform of each, and their template."""
    cohort = simulate_warped_heads(head_count)
    volumes, transforms = _add_cohort(scene, cohort), []
    for index, volume in enumerate(volumes):
        node = add_node(scene, "vtkMRMLGridTransformNode", f"{volume.GetName()} true transform")
        node.SetNodeReferenceID(ALIGNED_VOLUME_ROLE, volume.GetID())
        transforms.append(set_transform(node, cohort.compute_transform(index), Grid.from_image(cohort.template)))
    return volumes, transforms, _add_volume(scene, cohort.template, "Demo template")


def add_misregistered_pair(scene: Scene) -> tuple[Node, Node, Node]:
    """Add two heads, and a transform between them that is correct except for a local error at the frontal target."""
    cohort = simulate_warped_heads(1)
    grid = Grid.from_image(cohort.template)
    points = grid.compute_voxel_centres()
    distances = np.linalg.norm(points.T - RAS_TO_LPS[:3, :3] @ _TARGETS["frontal"], axis=1)
    displacements = map_points(cohort.compute_transform(0), points) - points
    displacements[0] += _LOCAL_ERROR_MM * np.exp(-0.5 * (distances / _LOCAL_ERROR_SIGMA_MM) ** 2)
    transform = build_field_transform(displacements.reshape(3, *grid.shape), grid)
    return (
        _add_volume(scene, cohort.template, "Demo fixed head"),
        _add_volume(scene, cohort.images[0], "Demo moving head"),
        set_transform(add_node(scene, "vtkMRMLGridTransformNode", "Demo transform"), transform, grid),
    )


def add_atlases(scene: Scene, atlas_count: int = 3) -> tuple[Node, list[Node], list[Node]]:
    """Add a head to segment, other heads as atlases, and the atlases' segmentations, which are hidden."""
    cohort = simulate_warped_heads(atlas_count + 1)
    volumes, segmentations = [], []
    for number in range(1, atlas_count + 1):
        volumes.append(_add_volume(scene, cohort.images[number], f"Demo atlas {number}"))
        segmentations.append(_add_tissues(scene, cohort.labels[number], f"Demo atlas {number} labels"))
        segmentations[-1].SetDisplayVisibility(False)
    return _add_volume(scene, cohort.images[0], "Demo head"), volumes, segmentations


def add_kidney_sequence(scene: Scene) -> Node:
    """Add a sequence of one coronal slice, in which the kidneys enhance while they move with breathing."""
    series = simulate_perfusion_series("kidney", size=128, frames=20)
    index = SequenceIndex([f"{seconds:.2f}" for seconds in series.times], "time", "s", is_numeric=True)
    frames = [VolumeContent(_embed_as_coronal_slice(frame)) for frame in series.frames]
    nodes = write_nodes(scene, SceneOutput("Demo", {"kidneys": SequenceContent(frames, index)}))
    for node in nodes.values():
        node.RemoveAttribute(KEY_ATTRIBUTE)  # These are inputs, not results.
    return nodes["kidneys"]


def _add_volume(scene: Scene, image: sitk.Image, name: str) -> Node:
    node = set_image(add_node(scene, "vtkMRMLScalarVolumeNode", name), image)
    node.CreateDefaultDisplayNodes()
    return node


def _add_tissues(scene: Scene, label_map: sitk.Image, name: str) -> Node:
    node = set_segments(add_node(scene, "vtkMRMLSegmentationNode", name), [SegmentLayer(label_map, _TISSUE_NAMES)])
    node.GetDisplayNode().SetOpacity2DOutline(0.35)  # A result stays visible through several sets of outlines.
    return node


def _add_cohort(scene: Scene, cohort: WarpedHeads) -> list[Node]:
    return [_add_volume(scene, image, f"Demo head {number}") for number, image in enumerate(cohort.images, 1)]


def _embed_as_coronal_slice(image: sitk.Image) -> sitk.Image:
    (x_spacing, y_spacing), (x_origin, y_origin) = image.GetSpacing(), image.GetOrigin()
    to_physical = np.array(
        [
            [0, 0, x_spacing, x_origin],
            [_KIDNEY_SLICE_THICKNESS_MM, 0, 0, 0],
            [0, -y_spacing, 0, -y_origin],
            [0, 0, 0, 1],
        ]
    )
    voxels = sitk.GetArrayFromImage(image)[None]
    return Grid(voxels.shape, to_physical).create_image(voxels)
