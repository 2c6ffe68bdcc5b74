"""Small images and nodes for the tests of the scene and the panels."""

import functools

import numpy as np
import SimpleITK as sitk
import slicer
import vtk

import shape_groups
from regsure.scene.nodes import add_node, set_image, set_transform
from scans import PROBE_POINTS, TRUE_POSES, simulate_head

LPS_TO_RAS = np.array([-1, -1, 1])
OBLIQUE_DIRECTION = sitk.Euler3DTransform((0, 0, 0), 0.3, -0.2, 0.5).GetMatrix()
SLICE_POINTS = np.pad(PROBE_POINTS[2], [(0, 1), (0, 0)])
SLICE_POSE = np.insert(np.insert(TRUE_POSES[2], 2, 0, axis=1), 2, [0, 0, 1, 0], axis=0)


@functools.cache
def simulate_group(shape=(20, 26, 24), image_count=3):
    """Return warped copies of a pattern with intensities from 0 to 2, their true transforms, and the pattern."""
    return shape_groups.simulate_group(shape, image_count)


def make_oblique(image):
    """Return a copy of a 3D image on an oblique, anisotropic grid far from the origin."""
    image = sitk.Image(image)
    image.SetDirection(OBLIQUE_DIRECTION)
    image.SetSpacing((1.0, 1.2, 1.5))
    image.SetOrigin((30, -200, 12))
    return image


def create_cube(start, side=6, label_value=1):
    """Return an oblique label map with one cube, whose first voxel has the array index ``start``."""
    voxels = np.zeros((16, 18, 20), np.uint8)
    voxels[tuple(slice(index, index + side) for index in np.broadcast_to(start, 3))] = label_value
    return make_oblique(sitk.GetImageFromArray(voxels))


def load_volume(image, directory, name):
    """Add a volume through a file and Slicer's reader, independently of RegSure's own conversion."""
    sitk.WriteImage(image, directory / f"{name}.nrrd")
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(directory / f"{name}.nrrd"), name, 0)


def add_volume(image, name="volume", kind="Scalar"):
    image = sitk.JoinSeries([image]) if image.GetDimension() == 2 else image
    node = set_image(add_node(slicer.mrmlScene, f"vtkMRML{kind}VolumeNode", name), image)
    node.CreateDefaultDisplayNodes()
    return node


def add_segmentation(name="segmentation", **masks):
    """Add one segment for each binary image, through Slicer's importer. ``None`` gives an empty segment."""
    node = add_node(slicer.mrmlScene, "vtkMRMLSegmentationNode", name)
    for segment_name, mask in masks.items():
        segment_ids = vtk.vtkStringArray()
        segment_ids.InsertNextValue(node.GetSegmentation().AddEmptySegment("", segment_name))
        if mask is not None:
            label_map = add_volume(mask, kind="LabelMap")
            assert slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(
                label_map, node, segment_ids
            )
            slicer.mrmlScene.RemoveNode(label_map)
    node.GetSegmentation().CollapseBinaryLabelmaps(False)
    return node


def add_points(points, name="points"):
    """Add a point list from LPS points of shape (3, n)."""
    node = add_node(slicer.mrmlScene, "vtkMRMLMarkupsFiducialNode", name)
    for point in points.T * LPS_TO_RAS:
        node.AddControlPoint(point.tolist())
    return node


def add_roi(centre, size):
    """Add an axis-aligned box. ``centre`` is in LPS mm."""
    node = add_node(slicer.mrmlScene, "vtkMRMLMarkupsROINode", "box")
    node.SetCenter((centre * LPS_TO_RAS).tolist())
    node.SetSize(size)
    return node


def add_transform(transform, grid=None, name="transform"):
    return set_transform(add_node(slicer.mrmlScene, "vtkMRMLTransformNode", name), transform, grid)


def add_translation(*offset):
    """Add a linear transform node that resamples by ``offset`` in LPS mm, and so moves its children by the opposite."""
    node = add_node(slicer.mrmlScene, "vtkMRMLLinearTransformNode", "translation")
    return set_transform(node, sitk.TranslationTransform(3, offset))


def set_parent(parent, *nodes):
    for node in nodes:
        node.SetAndObserveTransformNodeID(parent.GetID())


def add_sequence(item_nodes, name, browser=None):
    """Move nodes into a sequence, 1.5 s apart. Return it and its browser."""
    sequence = add_node(slicer.mrmlScene, "vtkMRMLSequenceNode", name)
    for index, node in enumerate(item_nodes):
        sequence.SetDataNodeAtValue(node, f"{1.5 * index:g}")
        slicer.mrmlScene.RemoveNode(node)
    browser = browser or slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
    browser.AddSynchronizedSequenceNode(sequence)
    browser.SetSelectedItemNumber(0)
    slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(browser)
    return sequence, browser


def add_shifted_frames(*shifts):
    """Add copies of a 2D head, each shifted anteriorly by so many mm."""
    head = simulate_head(2)
    translations = [sitk.TranslationTransform(2, (0.0, shift)) for shift in shifts]
    return [add_volume(sitk.Resample(head, translation, sitk.sitkBSpline), "frame") for translation in translations]


def save_and_reopen_scene(directory):
    scene, path = slicer.mrmlScene, str(directory / "scene.mrb")
    assert scene.WriteToMRB(path)
    scene.Clear(0)
    assert scene.ReadFromMRB(path, True)


def resample_in_slicer(volume, transform, reference):
    """Return the voxels of ``volume`` under ``transform`` on the grid of ``reference``, as Slicer computes them."""
    set_parent(transform, volume)
    resampled = slicer.modules.volumes.logic().ResampleVolumeToReferenceVolume(volume, reference)
    volume.SetAndObserveTransformNodeID(None)
    voxels = slicer.util.arrayFromVolume(resampled).copy()
    slicer.mrmlScene.RemoveNode(resampled)
    return voxels


def map_in_slicer(transform_node, points):
    """Map fixed LPS points, shape (3, n), to moving points with the node's own VTK transform."""
    transform = transform_node.GetTransformFromParent()
    return (np.array([transform.TransformPoint(point) for point in points.T * LPS_TO_RAS]) * LPS_TO_RAS).T
