"""Group directories, manifests, colour tables and delimited text."""

import pytest

from dicom_files import create_siemens_mosaic, save_instance, write_slices
from image_cases import AXIAL, VOXELS
from regsure import InputError
from regsure.core.table import Table
from regsure.files.colour_tables import read_colour_table
from regsure.files.manifests import find_images, read_image_manifest
from regsure.files.names import build_display_names
from regsure.files.tables import split_rows


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()


def test_a_group_directory_mixes_files_of_any_format_with_dicom(tmp_path, caplog):
    create_files(tmp_path, "s1.nii.gz", "s1.json", "s10.mgz", "s4.mhd", "s4.raw", "labels/s1.nii.gz")
    create_files(tmp_path, "output/result.json", "output/template.nii.gz")
    write_slices(tmp_path / "s2" / "series")
    save_instance(create_siemens_mosaic(VOXELS, AXIAL), tmp_path / "s3.dcm")
    assert [path.name for path in find_images(tmp_path)] == ["s1.nii.gz", "s2", "s3.dcm", "s4.mhd", "s10.mgz"]
    assert not caplog.text


def test_a_file_of_an_unknown_format_is_reported(tmp_path, caplog):
    create_files(tmp_path, "s1.nii", "s2.nii", "s3.czi")
    assert len(find_images(tmp_path)) == 2
    assert "s3.czi" in caplog.text


def test_a_subdirectory_of_image_files_beside_the_members_is_refused(tmp_path):
    create_files(tmp_path, "s1.nii", "s2.nii", "s3/t1.nii")
    with pytest.raises(InputError, match="subdirectory s3"):
        find_images(tmp_path)


def test_loose_slices_of_a_series_are_not_members(tmp_path):
    write_slices(tmp_path)
    with pytest.raises(InputError, match="loose files of one DICOM series"):
        find_images(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "a.nii\nstudy#series=3\n",
        "image\na.nii\nstudy#series=3",
        "\ufeffMy study;;\r\n\r\nAge;Image Path;\r\n71;a.nii;\r\n;;\r\n64; study#series=3 ;\r\n",
        'notes,image\n"two\nlines",a.nii\n5" disk,"study#series=3" \n',
    ],
)
def test_a_manifest_gives_paths_relative_to_its_directory(text, tmp_path):
    (tmp_path / "list.csv").write_bytes(text.encode())
    paths = [row.files["image"] for row in read_image_manifest(tmp_path / "list.csv")]
    assert paths == [tmp_path / "a.nii", tmp_path / "study#series=3"]


@pytest.mark.parametrize(
    "text",
    [
        "image,labels,name\nin/a.nii,in/a-seg.nii,A\nin/b c.nii,in/b-seg.nii,B\n",
        "\ufeffOur cohort, 2026;;\r\n;;\r\nSubject ID;IMAGE;Segmentation\r\nA;in\\a.nii;in\\a-seg.nii\r\n;;\r\n"
        'B;"in/b c.nii"; in/b-seg.nii \r\n',
        "age\tImage path\tLabel file\tName\n71,5\tin/a.nii\tin/a-seg.nii\tA\n\n68\tin/b c.nii\tin/b-seg.nii\tB",
    ],
)
def test_a_manifest_from_a_spreadsheet_is_read(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    rows = read_image_manifest(tmp_path / "list.csv")
    assert [(row.name, row.files["image"], row.files["labels"].name) for row in rows] == [
        ("A", tmp_path / "in" / "a.nii", "a-seg.nii"),
        ("B", tmp_path / "in" / "b c.nii", "b-seg.nii"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a.nii,b.nii\nc.nii,d.nii", "no header"), ("image,name\n,A", "no image on line 2"), ("image\n", "lists nothing")],
)
def test_an_ambiguous_or_empty_manifest_is_refused(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_image_manifest(tmp_path / "list.csv")


@pytest.mark.parametrize(
    "remainder",
    ["a,b", "a,b\nc,d\n", 'a,b\n"c",d\n', "a,b\n" * 40_000],
    ids=["last line", "end of file", "closed by a later cell", "over the field size limit"],
)
def test_an_unclosed_quotation_mark_is_refused_with_its_line(remainder):
    with pytest.raises(InputError, match="Line 2 of the list has a quotation mark that is not closed"):
        split_rows(f'name,image\n"{remainder}', "list")


def test_display_names_are_distinct_and_omit_directories():
    sources = ["patient/t1.nii.gz", "other/t1.nrrd", "patient/bold.nii.gz#frame=0", VOXELS]
    assert build_display_names(sources, None) == ["t1 #1", "t1 #2", "bold#frame=0", "#4"]


def test_text_that_starts_like_a_formula_is_escaped():
    assert Table(["name", "value"], [["=1+1", -2.5]]).to_csv().splitlines()[1] == "'=1+1,-2.5"


@pytest.mark.parametrize(
    ("text", "message"),
    [("LabelValue,Color_R\n1,221\n", "numbers where names"), ("value;name\n2.000;liver\n", "Line 2 .* '2.000;liver'")],
)
def test_an_ambiguous_colour_table_is_refused(text, message, tmp_path):
    (tmp_path / "colours.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_colour_table(tmp_path / "colours.csv")
