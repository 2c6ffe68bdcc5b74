"""Point files are read as LPS mm, and markups come back as markups."""

import json

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from regsure import InputError
from regsure.files.point_files import read_points

EXPECTED = [[1.5, -2, 3], [4, 5, 6]]
MARKUPS = {
    "markups": [
        {
            "type": "Curve",
            "coordinateSystem": "RAS",
            "controlPoints": [
                {"label": "unset", "positionStatus": "undefined"},
                {"label": "apex", "description": "tip", "position": [-1.5, 2, 3]},
            ],
            "measurements": [{"name": "length", "value": 12.0}],
            "display": {"color": [1, 0, 0]},
        },
        {"type": "Fiducial", "coordinateUnits": "um", "controlPoints": [{"position": [4000, 5000, 6000]}]},
    ]
}
VTK_HEADER = b"# vtk DataFile Version 3.0\n%s\n%s\nDATASET POLYDATA\nPOINTS 2 float\n"
POINT_FILES = {
    "plain.csv": "1.5,-2,3\n4,5,6\n",
    "numbered.csv": "# From the planning scan, in mm\nname,x,y,z\n#1,1.5,-2,3\n#2,4,5,6\n",
    "labelled.csv": "a,1.5,-2,3\nb,4,5,6\n",
    "spaces.txt": "1.5 -2  3\n4 5 6\n",
    "excel.csv": "\ufeffMy points;;;\r\n\r\nLabel;X (mm);Y (mm);Z (mm)\r\na;1,5;-2;3\r\n;;;\r\nb;4;5;6\r\n",
    "slicer.csv": "label,r,a,s,defined\na,-1.5,2,3,1\nb,-4,-5,6,1\n",
    "order.tsv": "z\ty\tx\n3\t-2\t1.5\n6\t5\t4\n",
    "ras_comment.csv": "# CoordinateSystem = RAS\nx,y,z\n-1.5,2,3\n-4,-5,6\n",
    "ras_titles.csv": "x_ras,y_ras,z_ras\n-1.5,2,3\n-4,-5,6\n",
    "ras_column.csv": "x,y,z,coordinateSystem\n-1.5,2,3,RAS\n4,5,6,LPS\n",
    "centimetres.csv": "x [cm],y [cm],z [cm]\n0.15,-0.2,0.3\n0.4,0.5,0.6\n",
    "summary.csv": "name,x,y,z,error\na,1.5,-2,3,1\nb,4,5,6,2\nMean,2.75,1.5,4.5,1.5\nMax,4,5,6,2\nTotal:,,,,3\n",
    "landmark_named_max.csv": "name,x,y,z\na,1.5,-2,3\nmax,4,5,6\n",
    "old.fcsv": "# columns = label,x,y,z,sel,vis\na,-1.5,2,3,1,1\nb,-4,-5,6,1,1\n",
    "new.fcsv": "# CoordinateSystem = LPS\n# columns = id,x,y,z,ow,label\n1,1.5,-2,3,0,a,2,0\n2,4,5,6,0,b,2,0\n",
    "points.mrk.json": json.dumps(MARKUPS),
    "elastix.txt": "point\n2\n1.5 -2 3\n4 5 6\n",
    "outputpoints.txt": "Point\t0\t; InputPoint = [ 0 0 0 ]\t; OutputPoint = [ 1.5 -2 3 ]\n"
    "Point\t1\t; InputPoint = [ 0 0 0 ]\t; OutputPoint = [ 4 5 6 ]\n",
    "ascii.vtk": VTK_HEADER % (b"3D Slicer output. SPACE=RAS", b"ASCII") + b"-1.5 2 3 -4\n-5 6\nVERTICES 0 0\n",
    "binary.vtk": VTK_HEADER % (b"vtk output", b"BINARY") + np.array(EXPECTED, ">f4").tobytes(),
}


def write_points(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", POINT_FILES)
def test_point_files_give_lps_millimetres(name, tmp_path):
    points = read_points(write_points(tmp_path / name, POINT_FILES[name]), "points", 3)
    np.testing.assert_allclose(points.positions, EXPECTED)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y,z\n1,2,3\n4,five,6\n", "Line 3"),
        ("a.csv", "x,y,z\n1,5,2,5,3,5\n", "Line 2"),
        ("a.csv", "1,2,3,4\n", "no columns named"),
        ("a.csv", "x,y,z\n", "no points"),
        ("a.csv", "# RAS, converted from LPS\nx,y,z\n1,2,3\n", "both RAS and LPS"),
        ("a.fcsv", "# CoordinateSystem = 2\na,1,2,3\n", "CoordinateSystem 2"),
        ("a.txt", "point\n3\n1 2 3\n4 5 6\n", "announces 3 points"),
        ("a.txt", "index\n1\n1 2 3\n", "index file"),
        ("a.vtk", VTK_HEADER % (b"title", b"ASCII") + b"1 2 3\n", "fewer than its 2"),
    ],
)
def test_unclear_point_files_are_refused(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_points(write_points(tmp_path / name, content), "points", 3)


@pytest.mark.parametrize("keyword", ["index\n", ""])
def test_elastix_indices_are_voxels_of_the_source_image(keyword, tmp_path):
    image = sitk.Image((4, 5, 6), sitk.sitkUInt8)
    image.SetSpacing((1, 2, 3))
    image.SetDirection((0, 1, 0, 1, 0, 0, 0, 0, 1))
    path = write_points(tmp_path / "indices.txt", f"{keyword}1\n1 2 4\n")
    mapped = regsure.apply_to_points(np.eye(4), path, direction="fixed-to-moving", fixed=image)
    np.testing.assert_allclose(mapped, [image.TransformIndexToPhysicalPoint((1, 2, 4))])


def test_markups_keep_their_structure_and_lose_stale_measurements(tmp_path):
    source = write_points(tmp_path / "in.mrk.json", json.dumps(MARKUPS))
    regsure.apply_transform(sitk.TranslationTransform(3, (-10, 0, 0)), source).save(tmp_path / "out")
    curve, point_list = json.loads((tmp_path / "out" / "points.mrk.json").read_text("utf-8"))["markups"]
    assert (curve["type"], curve["coordinateSystem"], curve["display"]) == ("Curve", "LPS", {"color": [1, 0, 0]})
    assert curve["controlPoints"][1] == {"label": "apex", "description": "tip", "position": [11.5, -2, 3]}
    assert "position" not in curve["controlPoints"][0]
    assert "measurements" not in curve
    assert (point_list["coordinateUnits"], point_list["controlPoints"][0]["position"]) == ("mm", [14, 5, 6])


def test_extra_columns_follow_their_points(tmp_path):
    source = write_points(tmp_path / "in.csv", POINT_FILES["summary.csv"])
    regsure.apply_transform(sitk.TranslationTransform(3, (-10, 0, 0)), source).save(tmp_path / "out")
    lines = (tmp_path / "out" / "points.csv").read_text("utf-8").splitlines()
    assert lines == ["label,l,p,s,error", "a,11.5,-2.0,3.0,1", "b,14.0,5.0,6.0,2"]
    assert regsure.load_result(tmp_path / "out").content.extra_columns == {"error": ["1", "2"]}
