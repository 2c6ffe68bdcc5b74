"""Bindings between a form's widgets and the module's parameter node.

A widget's object name is its key in the parameter node, and so in saved scenes: never rename a bound widget.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..scene.nodes import Node, get_referenced_nodes, is_node_of_class, set_referenced_nodes


class WidgetBinding:
    """Base class for a value that is held in one property of a widget.

    The parameter node holds the authoritative value. ``signal`` is emitted when the widget changes, and
    ``default`` is the widget's value in the form.
    """

    signal: str
    propertyName: str

    def __init__(self, widget: Any) -> None:
        self.widget = widget
        self.name: str = widget.objectName
        self.default = self.getWidgetValue()

    def getWidgetValue(self) -> Any:
        return getattr(self.widget, self.propertyName)

    def updateWidget(self, parameterNode: Node) -> None:
        value = self.readValue(parameterNode)
        if self.getWidgetValue() != value:  # Assigning an equal value would move the text cursor.
            setattr(self.widget, self.propertyName, value)

    def writeValue(self, parameterNode: Node, value: Any) -> None:
        parameterNode.SetParameter(self.name, str(value))

    def readValue(self, parameterNode: Node) -> Any:
        """Return the stored value, or ``default`` if it is absent or invalid."""
        if not parameterNode.HasParameter(self.name):
            return self.default
        try:
            return self.parseValue(parameterNode.GetParameter(self.name))
        except ValueError:
            return self.default

    def parseValue(self, text: str) -> Any:
        return type(self.default)(text)


class TextBinding(WidgetBinding):
    """Binds a ``QLineEdit``."""

    signal, propertyName = "textChanged(QString)", "text"


class PathBinding(WidgetBinding):
    """Binds a ``ctkPathLineEdit``."""

    signal, propertyName = "currentPathChanged(QString)", "currentPath"


class FloatBinding(WidgetBinding):
    """Binds a ``QDoubleSpinBox``."""

    signal, propertyName = "valueChanged(double)", "value"


class IntegerBinding(WidgetBinding):
    """Binds a ``QSpinBox``."""

    signal, propertyName = "valueChanged(int)", "value"


class BooleanBinding(WidgetBinding):
    """Binds a ``QCheckBox``."""

    signal, propertyName = "toggled(bool)", "checked"

    def parseValue(self, text: str) -> bool:
        return text == "True"


class ChoiceBinding(WidgetBinding):
    """Binds a ``QComboBox``. ``choices`` maps each value to its item text, and the first is the default."""

    signal = "currentIndexChanged(int)"

    def __init__(self, widget: Any, choices: Mapping[str, str]) -> None:
        self.values = populateComboBox(widget, choices)
        super().__init__(widget)

    def getWidgetValue(self) -> str:
        return self.values[self.widget.currentIndex]

    def updateWidget(self, parameterNode: Node) -> None:
        self.widget.currentIndex = self.values.index(self.readValue(parameterNode))

    def parseValue(self, text: str) -> str:
        return text if text in self.values else self.default


class SegmentBinding(ChoiceBinding):
    """Binds a ``QComboBox`` to a segment ID of the node in the binding ``sourceName``.

    The empty ID, shown as ``emptyText``, selects no single segment. The widget is hidden unless the node is a
    segmentation.
    """

    def __init__(self, widget: Any, sourceName: str, emptyText: str = "All segments") -> None:
        self.sourceName = sourceName
        self._emptyText = emptyText
        self._choices = {"": emptyText}
        super().__init__(widget, self._choices)

    def updateWidget(self, parameterNode: Node) -> None:
        node = parameterNode.GetNodeReference(self.sourceName)
        isSegmentation = is_node_of_class(node, "vtkMRMLSegmentationNode")
        choices = {"": self._emptyText}
        if isSegmentation:
            segmentation = node.GetSegmentation()
            choices |= {key: segmentation.GetSegment(key).GetName() for key in segmentation.GetSegmentIDs()}
        # A deleted segment stays selected, so that the selection never widens to all segments by itself.
        choices.setdefault(self.readValue(parameterNode), "(a deleted segment)")
        if choices != self._choices:
            self._choices, self.values = choices, populateComboBox(self.widget, choices)
        self.widget.visible = isSegmentation
        super().updateWidget(parameterNode)

    def parseValue(self, text: str) -> str:
        return text


class NodeBinding(WidgetBinding):
    """Binds a ``qMRMLNodeComboBox`` to a node reference."""

    signal = "currentNodeChanged(vtkMRMLNode*)"

    def getWidgetValue(self) -> Node | None:
        return self.widget.currentNode()

    def updateWidget(self, parameterNode: Node) -> None:
        self.widget.setCurrentNode(self.readValue(parameterNode))

    def writeValue(self, parameterNode: Node, value: Node | None) -> None:
        set_referenced_nodes(parameterNode, self.name, [] if value is None else [value])

    def readValue(self, parameterNode: Node) -> Node | None:
        return next(iter(get_referenced_nodes(parameterNode, self.name)), None)


class NodeListBinding(WidgetBinding):
    """Binds a ``qMRMLCheckableNodeComboBox`` to a list of node references."""

    signal = "checkedNodesChanged()"

    def getWidgetValue(self) -> list[Node]:
        return list(self.widget.checkedNodes())

    def updateWidget(self, parameterNode: Node) -> None:
        checkedNodes, storedNodes = set(self.getWidgetValue()), set(self.readValue(parameterNode))
        for node in checkedNodes - storedNodes:
            self.widget.uncheck(node)
        for node in storedNodes - checkedNodes:
            self.widget.check(node)

    def writeValue(self, parameterNode: Node, value: list[Node]) -> None:
        # Lists are paired by index, so they are stored in scene order, which is the order that the selector shows.
        orderedNodes = [node for node in parameterNode.GetScene().GetNodes() if node in value]
        set_referenced_nodes(parameterNode, self.name, orderedNodes)

    def readValue(self, parameterNode: Node) -> list[Node]:
        return get_referenced_nodes(parameterNode, self.name)


def capitaliseFirst(text: str) -> str:
    """Capitalise the first letter and, unlike ``str.capitalize``, keep the case of the others."""
    return text[:1].upper() + text[1:]


def addAutomaticChoice(choices: Mapping[str, str]) -> dict[str, str]:
    """Return ``choices`` after an item, with the empty value, that leaves the choice to the job."""
    return {"": "Automatic"} | {value: capitaliseFirst(text) for value, text in choices.items()}


def populateComboBox(comboBox: Any, choices: Mapping[str, str]) -> list[str]:
    """Replace the items with the texts of ``choices``, and return its values in the same order."""
    comboBox.clear()
    for text in choices.values():
        comboBox.addItem(text)
    return list(choices)
