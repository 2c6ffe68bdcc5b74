"""GroupwiseReg: templates, deformable pairs, motion correction and segmentation from atlases."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleLogic

# The library is beside this file when installed, and in src in a checkout. It must override any pip-installed copy.
_MODULE_DIRECTORY = Path(__file__).resolve().parent
_IS_INSTALLED = (_MODULE_DIRECTORY / "regsure").is_dir()
sys.path.insert(0, str(_MODULE_DIRECTORY if _IS_INSTALLED else _MODULE_DIRECTORY.parent / "src"))

from regsure.panels.module import PanelTest, PanelWidget, SceneMethod, describeModule  # noqa: E402

_HELP_TEXT = """
<p>Choose a task, select its inputs and press Apply, or try it with <b>Load demo data</b>.</p>
<p>A <b>group</b> gets an unbiased template, a variance map, and a transform for each volume. A <b>pair</b> gets a
transform, the registered volume and an error map in mm. A <b>sequence</b> is corrected for motion while its contrast
changes, and gets plots of its motion and of each region's intensity. <b>Atlases</b> give a segmentation.</p>
<p>To move a volume or a segmentation by a result, put it under the transform in the Data module.</p>
"""


class GroupwiseReg(ScriptedLoadableModule):
    """The module's entry in Slicer."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        describeModule(parent, "GroupwiseReg", _HELP_TEXT)


class GroupwiseRegWidget(PanelWidget):
    """The module's panel."""

    def setup(self) -> None:
        from regsure.panels.groupwise import GroupwisePanel

        super().setup()
        self.logic = GroupwiseRegLogic()
        self.panel = GroupwisePanel(self, self.logic)


class GroupwiseRegLogic(ScriptedLoadableModuleLogic):
    """Calls for the Python console. Each blocks until it is done; ``help()`` lists its options."""

    registerGroup = SceneMethod("group_logic", "register_volumes")
    extendGroup = SceneMethod("group_logic", "extend_template")
    registerPair = SceneMethod("confidence_logic", "register_nodes", model="elastic")
    correctMotion = SceneMethod("motion_logic", "correct_sequence")
    measureCurves = SceneMethod("motion_logic", "measure_region_curves")
    segmentFromAtlases = SceneMethod("fusion_logic", "segment_volume")


class GroupwiseRegTest(PanelTest):
    """Self-tests on the demo data."""

    def test_demo_group_gets_a_template(self) -> None:
        nodes = self.applyToDemo("GroupwiseReg", mode="group")
        verdicts = [node.GetAttribute("RegSure.verdict") for node in nodes.values() if node.IsA("vtkMRMLTransformNode")]
        self.assertEqual(verdicts, ["ok"] * 4)
        self.assertGreater(slicer.util.arrayFromVolume(nodes["template"]).std(), 0)

    def test_demo_pair_is_aligned(self) -> None:
        nodes = self.applyToDemo("GroupwiseReg", mode="pair")
        fixed, moving = (slicer.util.array(f"Demo head {number}") for number in (1, 2))
        residual = abs(slicer.util.arrayFromVolume(nodes["registered"]) - fixed).mean()
        self.assertLess(residual, abs(moving - fixed).mean() / 2)

    def test_demo_sequence_moves_mainly_along_the_superior_axis(self) -> None:
        nodes = self.applyToDemo("GroupwiseReg", mode="sequence")
        self.assertEqual(nodes["corrected"].GetNumberOfDataNodes(), nodes["transforms"].GetNumberOfDataNodes())
        superior, lateral = (
            slicer.util.arrayFromTableColumn(nodes["motion"], f"shift {axis} (mm)").std() for axis in "SR"
        )
        self.assertGreater(superior, max(2, 2 * lateral))
