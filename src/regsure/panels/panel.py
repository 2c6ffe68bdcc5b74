"""The base class of the panels. It synchronises a form with the parameter node and runs jobs from its values."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import slicer
import vtk

from ..scene.job_request import JobRequest
from ..scene.node_content import SceneOutput
from ..scene.node_writer import KEY_ATTRIBUTE
from ..scene.nodes import Node
from . import views
from .job_controller import JobController
from .result_view import ResultView
from .widget_bindings import NodeBinding, NodeListBinding, PathBinding, SegmentBinding, TextBinding, WidgetBinding

FormValues = SimpleNamespace  # Each binding's value, as an attribute named after its widget.

_VERSION_PARAMETER = "FormatVersion"
_FORMAT_VERSION = "2"
_READABLE_VERSIONS = ("", "1", _FORMAT_VERSION)  # Version 2 only adds widgets and choices. A new scene has no version.
# Observer priorities. Slicer's node selectors observe the scene at priorities between -10 and 10.
_BEFORE_SELECTORS, _AFTER_SELECTORS = 100.0, -100.0


class FormError(Exception):
    """The form's values do not describe a job. The message tells the user what to change."""


@dataclass(frozen=True)
class PendingJob:
    """A job that Apply can start.

    ``buildRequest(arguments)`` copies the input nodes, so it is called only then. A job with the same title and
    ``sourceNodes`` as the last one replaces that job's result.
    """

    jobName: str
    sourceNodes: list[Node]
    buildRequest: Callable[[Mapping[str, Any]], JobRequest]
    arguments: Mapping[str, Any]


class Panel(abc.ABC):
    """A module's form above the shared Apply and Result sections.

    Parameters
    ----------
    moduleWidget : ScriptedLoadableModuleWidget
        Provides the layout and the path of the form.
    logic : ScriptedLoadableModuleLogic
        Provides the parameter node.
    """

    PRESERVED_BY_DEMO: tuple[str, ...] = ()  # The bindings that Load demo data does not reset.
    PREFERRED_KEYS: tuple[str, ...] = ()  # The outputs that a new result shows first.

    @abc.abstractmethod
    def createBindings(self, ui: Any) -> list[WidgetBinding]:
        """Bind the widgets of the module's form."""

    @abc.abstractmethod
    def updateVisibility(self, values: FormValues) -> None:
        """Show and enable only the widgets that apply."""

    @abc.abstractmethod
    def prepareJob(self, values: FormValues) -> PendingJob:
        """Return the job that Apply would start, or raise ``FormError``."""

    @abc.abstractmethod
    def addDemoData(self, values: FormValues) -> tuple[Mapping[str, Any], Node]:
        """Add demo data to the scene. Return the form values that select it, and the volume or sequence to show."""

    def __init__(self, moduleWidget: Any, logic: Any) -> None:
        self._logic = logic
        self._observations = slicer.util.VTKObservationMixin()
        self._parameterNode: Node = None
        self._isUpdatingWidgets = self._isBatchProcessing = self._isRemovingNode = False
        # IDs rather than nodes: a reference would keep a node's voxels in memory after it has left the scene.
        self._sourceNodeIds: list[str] = []
        self._form = slicer.util.loadUI(moduleWidget.resourcePath(f"UI/{moduleWidget.moduleName}.ui"))
        sharedForm = slicer.util.loadUI(str(Path(__file__).with_name("RunAndResult.ui")))
        moduleWidget.layout.addWidget(self._form)
        moduleWidget.layout.addWidget(sharedForm, 1)
        self.ui = slicer.util.childWidgetVariables(self._form)
        self.sharedUi = slicer.util.childWidgetVariables(sharedForm)
        self.jobController = JobController(self.sharedUi, self._onOutput, self.updateWidgets)
        self.resultView = ResultView(self.sharedUi, lambda: self._parameterNode, self.PREFERRED_KEYS)
        bindings = [
            *self.createBindings(self.ui),
            PathBinding(self.sharedUi.outputDirectory),
            TextBinding(self.sharedUi.reportTitle),
        ]
        self.bindings = {binding.name: binding for binding in bindings}
        for binding in self.bindings.values():
            self._connectBinding(binding)
        self.ui.demoButton.connect("clicked()", self._onDemoClicked)
        self.sharedUi.applyButton.connect("clicked()", self._onApplyClicked)
        self.sharedUi.exportButton.connect("clicked()", self._onExportClicked)
        self._observeScene(slicer.mrmlScene)
        self._onEndBatchProcess()

    def getValues(self) -> FormValues:
        """Read the form's values from the parameter node."""
        return FormValues(**{name: binding.readValue(self._parameterNode) for name, binding in self.bindings.items()})

    def setValues(self, **values: Any) -> None:
        """Write form values, by widget name, to the parameter node. A new segmentation resets its segment."""
        with slicer.util.NodeModify(self._parameterNode):
            self._parameterNode.SetParameter(_VERSION_PARAMETER, _FORMAT_VERSION)
            for binding in self.bindings.values():
                if isinstance(binding, SegmentBinding) and binding.sourceName in values:
                    binding.writeValue(self._parameterNode, "")
            for name, value in values.items():
                self.bindings[name].writeValue(self._parameterNode, value)
        self.jobController.showMessage("")

    def updateWidgets(self) -> None:
        """Update every widget from the parameter node."""
        if self._isUpdatingWidgets or self._isBatchProcessing:
            return
        self._isUpdatingWidgets = True
        try:
            for binding in self.bindings.values():
                binding.updateWidget(self._parameterNode)
            values = self.getValues()
            self.updateVisibility(values)
            self.jobController.updateWidgets(self._findFormError(values))
            self._form.enabled = self.sharedUi.outputSection.enabled = self.jobController.worker is None
            self.resultView.updateWidgets()
        finally:
            self._isUpdatingWidgets = False

    def close(self) -> None:
        """Stop any job and all observers."""
        self.jobController.stopJob()
        self._observations.removeObservers()
        self._isBatchProcessing = True  # Ignores the selectors, which observe the scene until Qt deletes them.

    def _findFormError(self, values: FormValues) -> str | None:
        try:
            self.prepareJob(values)
        except FormError as error:
            return str(error)
        return None

    def _connectBinding(self, binding: WidgetBinding) -> None:
        def onWidgetChanged() -> None:
            # A selector also changes when the scene does. Only the user's changes are stored.
            if self._isUpdatingWidgets or self._isBatchProcessing or self._isRemovingNode:
                return
            if binding.getWidgetValue() != binding.readValue(self._parameterNode):
                self.setValues(**{binding.name: binding.getWidgetValue()})

        def onAllClicked() -> None:
            uncheckedNodes = [node for node in binding.widget.uncheckedNodes() if _isSelectedByAll(node)]
            self.setValues(**{binding.name: binding.getWidgetValue() + uncheckedNodes if uncheckedNodes else []})

        if isinstance(binding, NodeBinding | NodeListBinding):
            binding.widget.setMRMLScene(slicer.mrmlScene)
        if isinstance(binding, NodeListBinding):
            getattr(self.ui, f"{binding.name}All").connect("clicked()", onAllClicked)
        binding.widget.connect(binding.signal, onWidgetChanged)

    def _observeScene(self, scene: Any) -> None:
        for event, method, priority in (
            (scene.StartBatchProcessEvent, self._onStartBatchProcess, _BEFORE_SELECTORS),
            (scene.EndBatchProcessEvent, self._onEndBatchProcess, _AFTER_SELECTORS),
            (scene.StartCloseEvent, self._onStartClose, _BEFORE_SELECTORS),
            (scene.NodeAboutToBeRemovedEvent, self._onNodeAboutToBeRemoved, _BEFORE_SELECTORS),
            (scene.NodeRemovedEvent, self._onNodeRemoved, _AFTER_SELECTORS),
        ):
            self._observations.addObserver(scene, event, method, priority=priority)

    def _onStartBatchProcess(self, *_: Any) -> None:
        self._isBatchProcessing = True

    def _onEndBatchProcess(self, *_: Any) -> None:
        """Attach to the parameter node, which closing or loading a scene can replace."""
        self._observations.removeObservers(self._onParameterNodeModified)
        self._parameterNode = node = self._logic.getParameterNode()
        self._observations.addObserver(node, vtk.vtkCommand.ModifiedEvent, self._onParameterNodeModified)
        self._isRemovingNode = False
        isNewerFormat = node.GetParameter(_VERSION_PARAMETER) not in _READABLE_VERSIONS
        if isNewerFormat:
            node.UnsetAllParameters()
            node.RemoveNodeReferenceIDs(None)
        self._isBatchProcessing = False
        if isNewerFormat:
            self.jobController.showMessage(
                "This scene's settings were saved by a later RegSure and have been reset. Its data are unchanged."
            )
        self.updateWidgets()

    def _onStartClose(self, *_: Any) -> None:
        self.jobController.stopJob()
        self.jobController.showMessage("")

    def _onNodeAboutToBeRemoved(self, *_: Any) -> None:
        self._isRemovingNode = True

    def _onNodeRemoved(self, *_: Any) -> None:
        self._isRemovingNode = False
        self.updateWidgets()

    def _onParameterNodeModified(self, *_: Any) -> None:
        if not self._isRemovingNode:
            self.updateWidgets()

    def _onDemoClicked(self) -> None:
        with self.jobController.reportErrors(), slicer.util.WaitCursor():
            demoValues, volume = self.addDemoData(self.getValues())
            resetNames = self.bindings.keys() - self.PRESERVED_BY_DEMO
            self.setValues(**{name: self.bindings[name].default for name in resetNames} | dict(demoValues))
            views.showNode(volume, volume, fit=True)

    def _onApplyClicked(self) -> None:
        values = self.getValues()
        if self.jobController.worker is not None or self._findFormError(values) is not None:
            return
        job = self.prepareJob(values)
        self._sourceNodeIds = [node.GetID() for node in job.sourceNodes]
        outputDirectory = Path(values.outputDirectory) if values.outputDirectory else None
        self.jobController.startJob(
            job.jobName,
            lambda: replace(
                job.buildRequest(job.arguments), output_directory=outputDirectory, report_title=values.reportTitle
            ),
        )

    def _onOutput(self, output: SceneOutput) -> None:
        self._parameterNode.SetParameter(_VERSION_PARAMETER, _FORMAT_VERSION)
        self.resultView.storeOutput(output, self._sourceNodeIds)

    def _onExportClicked(self) -> None:
        with self.jobController.reportErrors():
            if (path := self.resultView.exportReport(self.getValues().reportTitle)) is not None:
                self.jobController.showMessage(f"The report was written to {path}")


def _isSelectedByAll(node: Node) -> bool:
    """The All button skips RegSure's own outputs, except transforms, which model quality takes as inputs."""
    return node.GetAttribute(KEY_ATTRIBUTE) is None or bool(node.IsA("vtkMRMLTransformNode"))
