"""The last result of a panel. It is stored in the parameter node, so that it is saved with the scene."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import qt
import slicer

from ..core.errors import InputError
from ..files.result_directory import write_single_file
from ..outputs.page import set_case_title
from ..scene.node_content import REPORT_KEY, SceneOutput
from ..scene.node_writer import KEY_ATTRIBUTE, write_nodes
from ..scene.nodes import Node, get_referenced_nodes, has_child_nodes, remove_nodes, set_referenced_nodes
from . import views
from .widget_bindings import capitaliseFirst, populateComboBox

# Keys in the parameter node, and so in saved scenes.
_SUMMARY_PARAMETER = "Result"
_OUTPUTS_ROLE = "Outputs"
_BACKGROUND_ROLE = "Backdrop"
_SOURCES_ROLE = "MadeFrom"

_VERDICT_STYLES = {"ok": ("OK", "#1e6b34"), "check": ("Check", "#8a5a00"), "failed": ("Failed", "#a31d17")}
_NO_VERDICT_STYLE = ("", "#27547d")
_HEADLINE_STYLE = "background: {}; color: white; font-weight: bold; padding: 8px; border-radius: 3px;"


class ResultView:
    """The Result section of ``RunAndResult.ui``, whose widgets are ``ui``.

    A new result shows its first volume, chart and table. Outputs in ``preferredKeys`` count as first.
    """

    def __init__(self, ui: Any, getParameterNode: Callable[[], Node], preferredKeys: Sequence[str]) -> None:
        self._preferredKeys = preferredKeys
        self._ui = ui
        self._getParameterNode = getParameterNode
        self._viewKeys: list[str] = []
        self._tableKeys: list[str] = []
        ui.viewChoice.connect("activated(int)", self._onViewActivated)
        ui.tableChoice.connect("activated(int)", self._showTable)

    def getNodes(self) -> dict[str, Node]:
        """Return the result's nodes by key."""
        nodes = get_referenced_nodes(self._getParameterNode(), _OUTPUTS_ROLE)
        return {node.GetAttribute(KEY_ATTRIBUTE): node for node in nodes}

    def storeOutput(self, output: SceneOutput, sourceNodeIds: Sequence[str]) -> None:
        """Create the nodes of ``output`` and show them.

        A result with the same title and ``sourceNodeIds`` as the last one replaces that result's nodes, except those
        that are its inputs.
        """
        scene, parameterNode = slicer.mrmlScene, self._getParameterNode()
        previousSourceIds = [node.GetID() for node in get_referenced_nodes(parameterNode, _SOURCES_ROLE)]
        reusableNodes = {}
        if self._readSummary().get("title") == output.title and previousSourceIds == list(sourceNodeIds):
            previousNodes = self.getNodes().items()
            reusableNodes = {key: node for key, node in previousNodes if node.GetID() not in output.input_node_ids}
        nodes = write_nodes(scene, output, reusableNodes)
        staleNodes = [node for key, node in reusableNodes.items() if node is not nodes.get(key)]
        remove_nodes(scene, [node for node in staleNodes if not has_child_nodes(node)])
        background = nodes.get(output.background_key or "") or scene.GetNodeByID(output.background_node_id or "")
        summary = {"title": output.title, "verdict": output.verdict, "headline": output.headline, "notes": output.notes}
        with slicer.util.NodeModify(parameterNode):
            parameterNode.SetParameter(_SUMMARY_PARAMETER, json.dumps(summary))
            set_referenced_nodes(parameterNode, _OUTPUTS_ROLE, nodes.values())
            set_referenced_nodes(parameterNode, _SOURCES_ROLE, filter(None, map(scene.GetNodeByID, sourceNodeIds)))
            set_referenced_nodes(parameterNode, _BACKGROUND_ROLE, [] if background is None else [background])
        self._ui.tableView.setMRMLTableNode(None)  # Makes the view fit its columns to a reused table.
        self.updateWidgets()
        self._ui.viewChoice.currentIndex = 0
        self._showInitialViews()

    def updateWidgets(self) -> None:
        """Show the result that the parameter node holds."""
        summary, nodes, ui = self._readSummary(), self.getNodes(), self._ui
        verdictText, colour = _VERDICT_STYLES.get(summary.get("verdict", ""), _NO_VERDICT_STYLE)
        ui.resultSection.visible = bool(summary)
        ui.resultSection.text = f"Result: {summary.get('title', '')}".replace("&", "&&")  # One & marks a mnemonic.
        ui.headlineLabel.text = ": ".join(filter(None, [verdictText, summary.get("headline")]))
        ui.headlineLabel.styleSheet = _HEADLINE_STYLE.format(colour)
        ui.notesLabel.text = "\n".join(summary.get("notes", []))
        ui.notesLabel.visible = bool(summary.get("notes"))
        ui.exportButton.enabled = REPORT_KEY in nodes
        keys = sorted(nodes, key=lambda key: (views.isChart(nodes[key]), key not in self._preferredKeys))
        viewKeys = [key for key in keys if views.isViewable(nodes[key])]
        tableKeys = [key for key in keys if nodes[key].IsA("vtkMRMLTableNode")]
        if viewKeys != self._viewKeys:
            self._viewKeys = populateComboBox(ui.viewChoice, {key: capitaliseFirst(key) for key in viewKeys})
        if tableKeys != self._tableKeys:
            self._tableKeys = populateComboBox(ui.tableChoice, {key: capitaliseFirst(key) for key in tableKeys})
        ui.viewRow.visible = bool(viewKeys)
        ui.tableRow.visible = ui.tableView.visible = bool(tableKeys)
        self._showTable(ui.tableChoice.currentIndex)

    def exportReport(self, caseTitle: str) -> Path | None:
        """Ask for a path and write the report there, under any ``caseTitle``. Return ``None`` if the user cancels."""
        fileName = qt.QFileDialog.getSaveFileName(
            self._ui.exportButton, "Export report", "report.html", "HTML (*.html)"
        )
        if not fileName:
            return None
        path = Path(fileName)
        if path.suffix.lower() not in (".html", ".htm"):
            path = path.with_name(f"{path.name}.html")
            if path.exists():  # The dialog confirmed replacing only the name without the suffix.
                raise InputError(f"The file {path} exists. Select it to replace it, or give another name.")
        page = self.getNodes()[REPORT_KEY].GetText()
        return write_single_file(path, set_case_title(page, caseTitle) if caseTitle else page, overwrite=True)

    def _readSummary(self) -> dict[str, Any]:
        summary: dict[str, Any] = json.loads(self._getParameterNode().GetParameter(_SUMMARY_PARAMETER) or "{}")
        return summary

    def _showNode(self, node: Node, *, fit: bool) -> None:
        views.showNode(node, self._getParameterNode().GetNodeReference(_BACKGROUND_ROLE), fit=fit)

    def _showInitialViews(self) -> None:
        """Show the first chart, which changes the layout, and then the first volume, which is fitted to it."""
        nodes = [self.getNodes()[key] for key in self._viewKeys]
        charts = [node for node in nodes if views.isChart(node)]
        volumes = [node for node in nodes if not views.isChart(node)]
        for node in charts[:1] + volumes[:1]:
            self._showNode(node, fit=True)

    def _onViewActivated(self, index: int) -> None:
        self._showNode(self.getNodes()[self._viewKeys[index]], fit=False)

    def _showTable(self, index: int) -> None:
        table = self.getNodes()[self._tableKeys[index]] if self._tableKeys else None
        if table is not self._ui.tableView.mrmlTableNode():  # Setting it again would reset the selection and widths.
            self._ui.tableView.setMRMLTableNode(table)
