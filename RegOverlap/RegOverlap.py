"""RegOverlap: overlap and fusion of labels, and the quality of a registration without labels."""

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
<p>Scores how well segmentations, label maps or probability volumes agree: for each label, accumulated over labels, and
for every two maps. Tick two or more and press Apply, or try it with <b>Load demo data</b>. They are read as displayed,
so to score a registration, put each under its transform. Tanimoto and Dice range from 0 to 1 (perfect).</p>
<p>The other tasks compare any two segments, and fuse several segmentations into a consensus. <b>Model quality</b> needs
no labels: it scores a groupwise registration by its appearance model. Lower scores are better.</p>
"""


class RegOverlap(ScriptedLoadableModule):
    """The module's entry in Slicer."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        describeModule(parent, "RegOverlap", _HELP_TEXT)


class RegOverlapWidget(PanelWidget):
    """The module's panel."""

    def setup(self) -> None:
        from regsure.panels.overlap import OverlapPanel

        super().setup()
        self.logic = RegOverlapLogic()
        self.panel = OverlapPanel(self, self.logic)


class RegOverlapLogic(ScriptedLoadableModuleLogic):
    """Calls for the Python console. Each blocks until it is done; ``help()`` lists its options."""

    overlap = SceneMethod("overlap_logic", "overlap_of_nodes")
    fuseLabels = SceneMethod("fusion_logic", "fuse_nodes")
    quality = SceneMethod("overlap_logic", "quality_of_nodes")


class RegOverlapTest(PanelTest):
    """Self-tests on the demo data."""

    def test_demo_segmentations_overlap_partially(self) -> None:
        nodes = self.applyToDemo("RegOverlap", mode="overlap")
        dice = slicer.util.arrayFromTableColumn(nodes["labels"], "dice")
        self.assertEqual(len(dice), 3)
        self.assertTrue(0.4 < dice.min() < dice.max() < 1, dice)

    def test_demo_group_has_valid_quality_scores(self) -> None:
        nodes = self.applyToDemo("RegOverlap", mode="quality")
        specificity, generalisation = slicer.util.arrayFromTableColumn(nodes["summary"], "value")
        self.assertTrue(0 < generalisation < specificity < 1, (generalisation, specificity))
