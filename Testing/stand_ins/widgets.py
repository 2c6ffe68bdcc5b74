"""The CTK and qMRML widgets that the forms use, on real Qt and a real scene, including the originals' side effects."""

import vtk
from PySide6 import QtCore, QtGui, QtWidgets

from stand_ins.allowed_members import list_members

Qt = QtCore.Qt


class _DynamicProperties:
    """Declares the allowed properties as dynamic properties, which Qt's form loader also sets."""

    def declare_properties(self):
        for members in list_members(type(self).__name__):
            for name, value in members.properties.items():
                self.setProperty(name, value)

    def event(self, event):
        if event.type() == QtCore.QEvent.Type.DynamicPropertyChange:
            self.on_property_changed(bytes(event.propertyName().data()).decode())
        return super().event(event)

    def on_property_changed(self, name):
        pass

    def set_child_widgets(self, *widgets):
        layout = QtWidgets.QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in widgets:
            layout.addWidget(widget)


class qMRMLNodeComboBox(_DynamicProperties, QtWidgets.QWidget):
    """Empty until it has a scene. When its node is removed, it selects an adjacent one and emits its signal.

    It ignores nodes that an import adds, and is rebuilt when the import or a closing of the scene ends.
    """

    currentNodeChanged = QtCore.Signal(object)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.scene, self.nodes, self.observer_tags, self.combo = None, [], [], QtWidgets.QComboBox()
        self.combo.setSizeAdjustPolicy(QtWidgets.QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.combo.currentIndexChanged.connect(lambda _: self.currentNodeChanged.emit(self.currentNode()))
        self.set_child_widgets(self.combo)
        self.declare_properties()
        self.setEnabled(False)

    def setMRMLScene(self, scene):
        for tag in self.observer_tags:
            self.scene.RemoveObserver(tag)
        self.scene, self.observer_tags = scene, []
        self.setEnabled(scene is not None)
        if scene is None:
            return

        def on_node_added(_scene, _event, node):
            if not scene.IsImporting():
                self._add_node(node)

        def on_node_about_to_be_removed(_scene, _event, node):
            if node in self.nodes:
                self._remove_item(self.nodes.index(node))

        on_node_added.CallDataType = on_node_about_to_be_removed.CallDataType = vtk.VTK_OBJECT
        self.observer_tags = [
            scene.AddObserver(scene.NodeAddedEvent, on_node_added, 10.0),
            scene.AddObserver(scene.NodeAboutToBeRemovedEvent, on_node_about_to_be_removed, -10.0),
            *(scene.AddObserver(event, self._rebuild_items) for event in (scene.EndImportEvent, scene.EndCloseEvent)),
        ]
        self._rebuild_items()

    def _rebuild_items(self, *_):
        self.nodes = []
        self.combo.clear()
        if self.property("noneEnabled"):
            self.nodes.append(None)
            self.combo.addItem(self.property("noneDisplay"))
        for node in self.scene.GetNodes():
            self._add_node(node)

    def _add_node(self, node):
        class_names = self.property("nodeTypes")
        is_listed_class = (
            any(map(node.IsA, class_names))
            if self.property("showChildNodeTypes")
            else node.GetClassName() in class_names
        )
        if is_listed_class and (self.property("showHidden") or not node.GetHideFromEditors()):
            self.nodes.append(node)
            self.combo.addItem(node.GetName())

    def _remove_item(self, index):
        del self.nodes[index]
        self.combo.removeItem(index)

    def currentNode(self):
        return self.nodes[self.combo.currentIndex()] if 0 <= self.combo.currentIndex() < len(self.nodes) else None

    def setCurrentNode(self, node):
        fallback_index = 0 if self.property("noneEnabled") else -1
        self.combo.setCurrentIndex(self.nodes.index(node) if node in self.nodes else fallback_index)


class qMRMLCheckableNodeComboBox(qMRMLNodeComboBox):
    checkedNodesChanged = QtCore.Signal()

    def __init__(self, parent=None):
        super().__init__(parent)
        self.checked_nodes = set()

    def _rebuild_items(self, *_):
        super()._rebuild_items()
        self._set_checked_nodes(set())

    def _add_node(self, node):
        super()._add_node(node)
        self.combo.setCurrentIndex(-1)

    def _remove_item(self, index):
        self.uncheck(self.nodes[index])
        super()._remove_item(index)

    def _set_checked_nodes(self, nodes):
        self.checked_nodes = nodes
        self.combo.setPlaceholderText(", ".join(node.GetName() for node in self.checkedNodes()) or "None")
        self.checkedNodesChanged.emit()

    def checkedNodes(self):
        return [node for node in self.nodes if node in self.checked_nodes]

    def uncheckedNodes(self):
        return [node for node in self.nodes if node not in self.checked_nodes]

    def check(self, node):
        if node in self.nodes:
            self._set_checked_nodes(self.checked_nodes | {node})

    def uncheck(self, node):
        self._set_checked_nodes(self.checked_nodes - {node})


class qMRMLTableView(QtWidgets.QTableView):
    node = None

    def mrmlTableNode(self):
        return self.node

    def setMRMLTableNode(self, node):
        self.node, model = node, QtGui.QStandardItemModel(self)
        if node is not None:
            table, columns = node.GetTable(), range(node.GetNumberOfColumns())
            names = [table.GetColumnName(column) for column in columns]
            model.setHorizontalHeaderLabels([node.GetColumnTitle(name) or name for name in names])
            for row in range(node.GetNumberOfRows()):
                model.appendRow([QtGui.QStandardItem(table.GetValue(row, column).ToString()) for column in columns])
        self.setModel(model)
        self.resizeColumnsToContents()


class ctkCollapsibleButton(_DynamicProperties, QtWidgets.QAbstractButton):
    _HEADER_HEIGHT = 24

    def __init__(self, parent=None):
        super().__init__(parent)
        self.setContentsMargins(0, self._HEADER_HEIGHT, 0, 0)
        self.declare_properties()

    def on_property_changed(self, name):
        self.setMaximumHeight(self._HEADER_HEIGHT if self.property("collapsed") else 1 << 20)
        self.setMinimumHeight(self._HEADER_HEIGHT if self.property("collapsed") else 0)

    def paintEvent(self, _):
        painter, header = QtGui.QPainter(self), QtCore.QRect(0, 0, self.width(), self._HEADER_HEIGHT)
        painter.fillRect(header, self.palette().midlight())
        arrow = "▸" if self.property("collapsed") else "▾"
        painter.drawText(
            header, Qt.AlignmentFlag.AlignVCenter | Qt.TextFlag.TextShowMnemonic, f"  {arrow} {self.text()}"
        )


class ctkPathLineEdit(_DynamicProperties, QtWidgets.QWidget):
    currentPathChanged = QtCore.Signal(str)

    def __init__(self, parent=None):
        super().__init__(parent)
        self.edit = QtWidgets.QLineEdit()
        self.set_child_widgets(self.edit, QtWidgets.QToolButton(text="..."))
        self.declare_properties()

    def on_property_changed(self, name):
        if name == "currentPath":
            self.edit.setText(self.property(name))
            self.currentPathChanged.emit(self.property(name))
