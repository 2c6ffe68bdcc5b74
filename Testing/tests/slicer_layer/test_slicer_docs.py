"""The console examples of the manual and of the docstrings, run on small nodes with the names that they use."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest
import slicer
from slicer.util import arrayFromVolume, getNode

import regsure
from regsure.scene.console import SceneResult
from scans import simulate_head
from scene_cases import SLICE_POINTS, add_points, add_segmentation, add_sequence, add_volume, simulate_group
from stand_ins.application import MODULES

DOCS_DIRECTORY = Path(__file__).resolve().parents[3] / "docs"
PAGE = (DOCS_DIRECTORY / "slicer.md").read_text("utf-8")
CONFIDENCE_EXAMPLE, GROUP_EXAMPLE, SERIES_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def example_nodes(application, scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = simulate_group((56, 64))[0]
    add_volume(simulate_head(2), "MR")
    add_volume(simulate_head(2, True, "T2"), "PET")
    add_points(SLICE_POINTS[:, :2], "Targets")
    add_segmentation("Tumours", GTV=images[0] > 1.5, GTV_Mass=images[1] > 1.5)
    add_sequence([add_volume(image, "frame") for image in images], "Perfusion")
    for number, image in enumerate(images, 1):
        add_volume(image, f"Subject {number}")
        add_volume(image > 1.5, f"Labels {number}", "LabelMap")
    for name, image in zip(("Before", "After"), images, strict=False):
        add_volume(image, name)


def run_example(code):
    """Run an example, check that the page lists the node keys of its results, and return its variables."""
    variables = {"slicer": slicer, "getNode": getNode}
    exec(code, variables)
    keys = [key for value in variables.values() if isinstance(value, SceneResult) for key in value.nodes]
    keys = [re.sub(r"Subject \d", "NAME", key) for key in keys if ":" not in key]  # A colon marks a chart's series.
    assert [key for key in keys if f"`{key}`" not in PAGE] == []
    return variables


def test_registration_and_evaluation_example():
    variables = run_example(CONFIDENCE_EXAMPLE)
    assert getNode("PET").GetParentTransformNode() is variables["shown"].nodes["transform"]
    assert regsure.load_result("pet-to-mr").verdict == variables["evaluation"].result.verdict == "ok"


def test_group_example():
    variables = run_example(GROUP_EXAMPLE)
    assert variables["after"] > variables["before"] + 0.05 and variables["quality"].specificity > 0


def test_pair_and_series_example(application):
    variables = run_example(SERIES_EXAMPLE)
    assert application.views["Red"].GetBackgroundLayer().GetVolumeNode() is variables["pair"].nodes["registered"]
    nodes = variables["corrected"].nodes
    displayed_frame = arrayFromVolume(nodes["browser"].GetProxyNode(nodes["corrected"]))
    assert np.array_equal(displayed_frame, arrayFromVolume(nodes["corrected"].GetNthDataNode(2)))
    assert variables["curves"].GetColumnIndex("GTV_Mass after") >= 0


def test_overlap_pages_example():
    section = (DOCS_DIRECTORY / "overlap.md").read_text("utf-8").partition("## In a Slicer scene")[2]
    volumes = [getNode(f"Subject {number}") for number in (1, 2, 3)]
    variables = {"slicer": slicer, "volumes": volumes, "template": volumes[0], "label_map": getNode("Labels 1")}
    variables["segmentation"] = add_segmentation(core=simulate_group((56, 64))[0][0] > 1.5)
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], variables)
    assert variables["output"].result.dice == 1


def test_docstring_examples(application):
    classes = {f"{name}Logic": getattr(application.modules[name].source, f"{name}Logic") for name in MODULES}
    methods = [getattr(cls, name) for cls in classes.values() for name in list(vars(cls)) if not name.startswith("_")]
    runner = doctest.DocTestRunner()
    for docstring, name in {method.__doc__: method.__name__ for method in methods}.items():
        variables = {"slicer": slicer, "getNode": getNode, **classes}
        results = runner.run(doctest.DocTestParser().get_doctest(docstring, variables, name, None, 0))
        assert results.attempted and not results.failed, name
