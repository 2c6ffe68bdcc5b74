"""Scenes saved by releases 0.1.0 and 0.2.0 open whole. The samples never change."""

import pytest
from slicer.util import arrayFromTableColumn, arrayFromVolume

from commands import STORED_DIRECTORY
from panel_actions import apply_and_wait, get_status
from regsure.scene.nodes import collect_nodes

PAIR_VALUES = {
    "fixed": "Fixed",
    "moving": "Moving",
    "fixedMask": "Reader A",
    "movingMask": "Reader B",
    "initial": "Initial",
    "measure": "ncc",
}
# Every widget of release 0.1.0 except the segment selectors. None has its default. Nodes are given by name.
STORED_VALUES = {
    "RegConfidence": PAIR_VALUES
    | dict.fromkeys(["targets", "fixedLandmarks", "movingLandmarks"], "Targets")
    | {"model": "affine", "level": 90, "magnification": 20, "prior": "prior.json", "makeVolumes": False},
    "RegOverlap": dict.fromkeys(["images", "reference", "templateVolume"], "Fixed")
    | {"mode": "quality", "maps": "Reader A, Reader B", "volumes": "Fixed, Moving", "transforms": "Initial"}
    | {"mask": "Reader A", "colourTable": "Labels", "weighting": "volume", "kind": "labels", "labels": "outer, inner"}
    | {"distances": False, "includeBackground": True, "keepIntensities": True}
    | {"tolerance": 4, "fullScale": 255, "radius": 2.5, "samples": 40, "modes": 3},
    "GroupwiseReg": PAIR_VALUES
    | dict.fromkeys(["labelMaps", "masks"], "Reader A, Reader B")
    | {"mode": "sequence", "model": "rigid", "volumes": "Fixed, Moving", "sequence": "Series", "referenceFrame": 0}
    | {"region": "Reader A", "mask": "Reader A", "makeAligned": True, "scoreQuality": True}
    | {"smoothness": 2, "dataTerm": "gradient"},
}
STORED_SEGMENTS = {
    "RegConfidence": {"fixedSegment": "outer", "movingSegment": "inner"},
    "RegOverlap": {"maskSegment": "outer"},
    "GroupwiseReg": {
        "fixedSegment": "outer",
        "movingSegment": "inner",
        "regionSegment": "outer",
        "maskSegment": "outer",
    },
}
STORED_RESULTS = {
    "RegConfidence": ("OK: typical error radius 0.11 mm at 90%", 7),
    "RegOverlap": ("Tanimoto 0.7772, Dice 0.8746; maps: 2, labels: 2, weighting: volume", 8),
    "GroupwiseReg": ("OK: 3 frames moved by 2 mm on average, and in places by 4 mm", 14),
}
# Settings that release 0.2.0 added, and the headline and the node count of each panel's result.
VERSION_2_PANELS = {
    "RegConfidence": (
        {"mode": "evaluate", "evaluatedTransform": "Initial", "movingLabels": "Reader B", "interpolation": "nearest"},
        ("Check: typical error radius 11 mm at 95%", 3),
    ),
    "RegOverlap": (
        {"mode": "fuse", "maps": "Reader A, Reader B", "fusionMethod": "staple", "labelMapping": "1=2"},
        ("Check: Fused 2 maps by STAPLE; labels: 1, Dice between the maps: 0.97", 6),
    ),
    "GroupwiseReg": (
        {"mode": "pair", "linearStage": "rigid", "rigidMask": "Reader A", "atlasLabels": "Reader B", "level": 90},
        ("OK: typical error radius 2.6 mm at 95%", 6),
    ),
}


@pytest.fixture
def stored_scene(scene):
    assert scene.ReadFromMRB(str(STORED_DIRECTORY / "scene-1.mrb"), True)


def assert_panel_state(panel, expected_values, expected_result):
    for name, expected in expected_values.items():
        value = panel.bindings[name].getWidgetValue()
        assert (", ".join(node.GetName() for node in collect_nodes(value)) or value) == expected, name
    assert (panel.sharedUi.headlineLabel.text, len(panel.resultView.getNodes())) == expected_result


@pytest.mark.parametrize("module_name", VERSION_2_PANELS)
def test_panel_restores_a_scene_of_version_2(open_panel, scene, module_name):
    assert scene.ReadFromMRB(str(STORED_DIRECTORY / "scene-2.mrb"), True)
    assert_panel_state(open_panel(module_name), *VERSION_2_PANELS[module_name])


@pytest.mark.parametrize("module_name", STORED_VALUES)
def test_panel_restores_its_settings_and_result(open_panel, stored_scene, application, tmp_path, module_name):
    panel = open_panel(module_name)
    assert_panel_state(panel, STORED_VALUES[module_name], STORED_RESULTS[module_name])
    for name, expected in STORED_SEGMENTS[module_name].items():
        assert getattr(panel.ui, name).currentText == expected
    assert "later RegSure" not in get_status(panel)
    panel.sharedUi.reportTitle.text = "Case 7"
    application.save_dialog_path = str(tmp_path / "report.html")
    panel.sharedUi.exportButton.click()
    assert "was written" in get_status(panel)
    assert "<title>Case 7: " in (tmp_path / "report.html").read_text("utf-8")


def test_stored_result_has_its_data_and_is_replaced_by_a_new_run(open_panel, stored_scene):
    panel = open_panel("RegConfidence")
    stored_nodes = panel.resultView.getNodes()
    assert arrayFromTableColumn(stored_nodes["parameters"], "estimate")[2:5] == pytest.approx([7, -4.3, 6.1], abs=0.3)
    assert 0 < arrayFromVolume(stored_nodes["error map"]).min() < 0.11
    panel.setValues(**dict.fromkeys(["fixedMask", "movingMask", "initial", "fixedLandmarks", "movingLandmarks"]))
    panel.setValues(model="rigid", makeVolumes=True)
    assert apply_and_wait(panel) == stored_nodes and not get_status(panel)
