"""The commands ``overlap`` and ``quality``, their files and their pages."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import SimpleITK as sitk
from pytest import approx

import regsure
from commands import read_csv_rows, run_command
from label_cases import create_cube, create_image
from regsure.outputs.charts import render_bar_chart, render_line_chart, render_matrix_chart
from shape_groups import perturb_transforms, simulate_group


def write_files(directory, items, suffix):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index}{suffix}" for index in range(len(items))]
    for item, path in zip(items, paths, strict=True):
        (sitk.WriteImage if isinstance(item, sitk.Image) else sitk.WriteTransform)(item, str(path))
    return paths


def test_a_pair_with_a_transform_distances_and_names(tmp_path):
    maps = write_files(
        tmp_path / "Doe John", [create_image(create_cube(4)), create_image(create_cube((4, 4, 7)))], ".nii.gz"
    )
    (shift,) = write_files(tmp_path, [sitk.TranslationTransform(3, (2, 0, 0))], ".tfm")
    (table := tmp_path / "names.csv").write_text("1,=<b>liver</b>\n")
    output_directory = tmp_path / "out"
    options = ["--distances", "--tolerance", 1, "--colour-table", table, "--labels", 1, 8, "-o", output_directory]
    assert run_command("overlap", *maps, "--transforms", "none", shift, *options) == 0
    result, (row,) = (
        json.loads((output_directory / "result.json").read_text("utf-8")),
        read_csv_rows(output_directory / "labels.csv"),
    )
    assert (result["format"], result["format_version"], result["absent"]) == ("regsure-overlap", 2, ["8"])
    assert (result["tanimoto"], result["tolerance"]["tanimoto"], float(row["hausdorff_mm"])) == approx((5 / 7, 1, 1))
    assert row["name"] == "'=<b>liver</b>"
    assert sitk.GetArrayFromImage(sitk.ReadImage(output_directory / "disagreement.nii.gz")).sum() == 72
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;liver" in page and "<b>liver" not in page
    assert not any(b"Doe John" in path.read_bytes() for path in output_directory.iterdir())
    assert run_command("overlap", *maps, "-o", output_directory) == 2


def test_a_group_with_empty_maps_names_its_outliers(tmp_path, capsys):
    maps = write_files(tmp_path, [create_image(create_cube(4) * (index < 5)) for index in range(7)], ".nrrd")
    assert run_command("overlap", *maps, "-o", tmp_path / "out") == 0
    assert "Outliers: 5, 6" in capsys.readouterr().out
    matrix = read_csv_rows(tmp_path / "out" / "pairwise.csv")
    assert (matrix[0]["1"], matrix[0]["5"], matrix[5]["6"]) == ("1.0", "0.0", "")
    assert json.loads((tmp_path / "out" / "result.json").read_text("utf-8"))["pairwise"][5][6] is None


def test_a_library_result_has_a_short_repr_and_saves(tmp_path):
    result = regsure.overlap([create_cube(4)[5], create_cube((4, 4, 7))[5]], disagreement=True)
    assert repr(result) == "Overlap(tanimoto=0.3333, dice=0.5000, weighting='equal', 2 maps, 1 labels)"
    assert float(read_csv_rows(result.save(tmp_path / "out") / "labels.csv")[0]["volume_1_mm2"]) == 36


def test_quality_of_one_registration_and_a_ranking_of_two(tmp_path, capsys):
    images, transforms, template = simulate_group((20, 26, 24), count=4)
    *paths, target = write_files(tmp_path, [*images, template], ".nrrd")
    fields = write_files(tmp_path, [*perturb_transforms(transforms, template, 2), *transforms], ".h5")
    common_arguments = ["quality", *paths, "--template", target, "--samples", 20]
    assert (
        run_command(*common_arguments, "--transforms", *fields[4:], "--distance", "euclidean", "-o", tmp_path / "one")
        == 0
    )
    expected = regsure.model_quality(images, transforms, template, samples=20, distance="euclidean")
    assert json.loads((tmp_path / "one" / "result.json").read_text("utf-8"))["specificity"] == approx(
        expected.specificity
    )
    assert (tmp_path / "one" / "report.html").read_text(encoding="utf-8").count("<img") == 9
    assert (
        run_command(
            *common_arguments, "--transforms", *fields, "--registrations", "poor", "true", "-o", tmp_path / "two"
        )
        == 0
    )
    assert [row["registration"] for row in read_csv_rows(tmp_path / "two" / "ranking.csv")] == ["true", "poor"]
    assert run_command(*common_arguments, "--transforms", *fields[1:], "-o", tmp_path / "three") == 2
    assert "7 transforms for 4 images" in capsys.readouterr().err


def test_charts_are_well_formed_and_keep_text_as_text():
    name, values_with_nan = "<script>&", [0.2, np.nan, 0.4]
    charts = [
        render_line_chart([0, 1, 2], {name: values_with_nan, "flat": [1, 1, 1]}, name, name, name),
        render_bar_chart([name] * 3, values_with_nan, name, name, errors=values_with_nan, marked=[0]),
        render_matrix_chart([name] * 3, np.diag(values_with_nan), name, (0, 1)),
    ]
    for chart in charts:
        svg = re.search("<svg.*</svg>", chart)[0]
        assert name in [text.text for text in ElementTree.fromstring(svg).iter("text")]
        assert "nan" not in svg and "<script>" not in chart
    assert "<img" in render_matrix_chart(["map"] * 100, np.eye(100), "large", (0, 1))
