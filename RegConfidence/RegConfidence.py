"""RegConfidence: linear registration, and evaluation of any transform, with a verdict and the error in mm."""

from __future__ import annotations

import math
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
<p>Aligns two volumes, or evaluates a transform from any tool, and states how far the result can be trusted. Select the
fixed and the moving volume and press Apply, or try it with <b>Load demo data</b>.</p>
<p>Read the verdict first. <b>OK</b>: use the transform. <b>Check</b>: read the findings and inspect the images.
<b>Failed</b>: do not use it. The error map gives the radius, in mm, within which each point's true match lies.
Parameters map fixed points to moving points along the R, A and S axes, about the fixed volume's centre.</p>
"""


class RegConfidence(ScriptedLoadableModule):
    """The module's entry in Slicer."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        describeModule(parent, "RegConfidence", _HELP_TEXT)


class RegConfidenceWidget(PanelWidget):
    """The module's panel."""

    def setup(self) -> None:
        from regsure.panels.confidence import ConfidencePanel

        super().setup()
        self.logic = RegConfidenceLogic()
        self.panel = ConfidencePanel(self, self.logic)


class RegConfidenceLogic(ScriptedLoadableModuleLogic):
    """Calls for the Python console. Each blocks until it is done; ``help()`` lists its options."""

    register = SceneMethod("confidence_logic", "register_nodes")
    evaluate = SceneMethod("evaluation_logic", "evaluate_nodes")
    importTransform = SceneMethod("transform_logic", "import_transform")
    exportTransform = SceneMethod("transform_logic", "export_transform")


class RegConfidenceTest(PanelTest):
    """Self-tests on the demo data."""

    def test_demo_pet_is_registered_within_one_millimetre(self) -> None:
        nodes = self.applyToDemo("RegConfidence", mode="register")
        self.assertEqual(nodes["transform"].GetAttribute("RegSure.verdict"), "ok")
        centre = nodes["transform"].GetTransformFromParent().TransformPoint((0, 0, 0))
        self.assertLess(math.dist(centre, (-6, 9, 4)), 1)
        self.assertGreater(nodes["ellipsoids"].GetPolyData().GetNumberOfPoints(), 0)

    def test_demo_transform_has_its_error_at_the_frontal_target(self) -> None:
        nodes = self.applyToDemo("RegConfidence", mode="evaluate")
        deep, frontal, parietal = slicer.util.arrayFromTableColumn(nodes["targets"], "error radius, mm")
        self.assertGreater(frontal, max(8, 2 * deep, 2 * parietal))
