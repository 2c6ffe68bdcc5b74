"""Slicer opens the files that `regsure apply` writes."""

import numpy as np
import SimpleITK as sitk
import slicer

import regsure
from regsure.cli import main

SHAPE = (24, 28, 32)


def test_slicer_opens_an_applied_segmentation_with_its_names_colours_and_layers(scene, tmp_path):
    layers = np.zeros((*SHAPE, 2), np.uint8)
    layers[4:12, 4:12, 4:12, 0], layers[8:16, 8:16, 8:20, 1] = 3, 1
    segmentation = sitk.GetImageFromArray(layers, isVector=True)
    segmentation.SetMetaData("PatientName", "confidential")
    for index, (name, label_value, colour) in enumerate([("liver", 3, "1 0 0"), ("lésion", 1, "0 0.5 1")]):
        fields = {"ID": f"S{index}", "Name": name, "LabelValue": label_value, "Layer": index, "Color": colour}
        for key, value in (fields | {"Extent": "4 19 4 15 4 15"}).items():
            segmentation.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(segmentation, tmp_path / "organs.seg.nrrd")
    sitk.WriteImage(sitk.Image(SHAPE[::-1], sitk.sitkUInt8), tmp_path / "reference.nrrd")
    sitk.WriteTransform(sitk.TranslationTransform(3, (-9.3, 0, 0)), tmp_path / "shift.tfm")
    paths = [str(tmp_path / name) for name in ("shift.tfm", "organs.seg.nrrd", "reference.nrrd", "out")]
    assert main(["apply", *paths[:2], "--reference", paths[2], "-o", paths[3]]) == 0

    output_path = tmp_path / "out" / "resampled.seg.nrrd"
    assert b"confidential" not in output_path.read_bytes()
    node = scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    node.AddDefaultStorageNode(str(output_path))
    assert node.GetStorageNode().ReadData(node)
    segments = [node.GetSegmentation().GetSegment(f"S{index}") for index in range(2)]
    assert [(segment.GetName(), segment.GetColor()) for segment in segments] == [
        ("liver", (1, 0, 0)),
        ("lésion", (0, 0.5, 1)),
    ]
    voxel_counts = [np.count_nonzero(slicer.util.arrayFromSegmentInternalBinaryLabelmap(node, f"S{i}")) for i in (0, 1)]
    assert voxel_counts == [8 * 8 * 8, 8 * 8 * 12]


def test_slicer_opens_applied_markups_as_their_own_type(scene, tmp_path):
    source = scene.AddNewNodeByClass("vtkMRMLMarkupsLineNode")
    for label, position in (("AC", (1, 2, 3)), ("PC", (4, 6, 3))):
        source.AddControlPoint(position, label)
    source.AddDefaultStorageNode(str(tmp_path / "line.mrk.json"))
    assert source.GetStorageNode().WriteData(source)
    regsure.apply_transform(np.diag([0.5, 0.5, 0.5, 1]), tmp_path / "line.mrk.json").save(tmp_path / "out")

    storage = scene.AddNewNodeByClass("vtkMRMLMarkupsJsonStorageNode")
    line = storage.AddNewMarkupsNodeFromFile(str(tmp_path / "out" / "points.mrk.json"))
    assert (line.GetClassName(), line.GetNthControlPointLabel(1)) == ("vtkMRMLMarkupsLineNode", "PC")
    np.testing.assert_allclose(line.GetNthControlPointPosition(1), (8, 12, 6))
