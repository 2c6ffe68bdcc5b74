"""``slicer.app``, ``qt`` and the loading of modules, around a scene from ``slicer_scene.start_scene``."""

import importlib.util
import os
import sys
import traceback
import types
from pathlib import Path

import slicer
import vtk
from PySide6 import QtCore, QtUiTools, QtWidgets

from stand_ins import scripted, widgets
from stand_ins.allowed_members import WIDGETS
from stand_ins.pythonqt import SWALLOWED_ERRORS, unwrap_object, wrap_object

MODULES = ("RegConfidence", "RegOverlap", "GroupwiseReg")
VIEW_ORIENTATIONS = {"Red": "Axial", "Green": "Coronal", "Yellow": "Sagittal"}


class Module:
    """A scripted module, loaded as Slicer loads it. Its widget is created on first use."""

    def __init__(self, path):
        self.name, self.path, self.widget, self.window = path.stem, str(path), None, None
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(self.name, path)
        self.source = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.source)
        self.description = scripted.ModuleDescription()
        self.description.path = self.path
        getattr(self.source, self.name)(self.description)

    def widgetRepresentation(self):
        if self.widget is None:
            self.window = QtWidgets.QWidget()
            self.widget = getattr(self.source, f"{self.name}Widget")(wrap_object(QtWidgets.QVBoxLayout(self.window)))
            self.widget.setup()
            self.window.show()
            self.widget.enter()
        return self

    def self(self):
        return self.widget

    def unload(self):
        if self.widget is not None:
            self.widget.cleanup()
            for selector in self.window.findChildren(widgets.qMRMLNodeComboBox):
                selector.setMRMLScene(None)
            self.window.close()
        self.widget = None


class Application:
    """Only the methods that the panels or ``slicer.util`` call. The three slice views have real logics."""

    def __init__(self, logic):
        self.modules, self.save_dialog_path, self.toolbar_browser = {}, "", None
        self.views, scene = {}, logic.GetMRMLScene()
        slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
        for name, orientation in VIEW_ORIENTATIONS.items():
            view = self.views[name] = slicer.vtkMRMLSliceLogic()
            view.SetMRMLApplicationLogic(logic)
            view.SetMRMLScene(scene)
            view.AddSliceNode(name).SetDefaultOrientation(orientation)
            view.GetSliceNode().SetOrientation(orientation)

    def load_modules(self, directories):
        """Load every ``.py`` file directly inside ``directories`` as a module."""
        for path in sorted(path for directory in directories for path in Path(directory).glob("*.py")):
            self.modules[path.stem] = Module(path)

    def stop(self):
        """Restore the scene. A slice logic that still shows a volume crashes when it is destroyed."""
        for module in self.modules.values():
            module.unload()
        scene = slicer.mrmlScene
        scene.Clear(0)
        for view in self.views.values():
            nodes = view.GetSliceNode(), view.GetSliceCompositeNode()
            view.SetMRMLScene(None)
            for node in nodes:
                scene.RemoveNode(node)
        scene.Clear(0)
        sys.excepthook = sys.__excepthook__

    def processEvents(self):
        QtWidgets.QApplication.processEvents()

    def moduleManager(self):
        return types.SimpleNamespace(module=self.modules.get)

    def layoutManager(self):
        logics = vtk.vtkCollection()
        for view in self.views.values():
            logics.AddItem(view)
        return types.SimpleNamespace(mrmlSliceLogics=lambda: logics)


class QUiLoader(QtUiTools.QUiLoader):
    def createWidget(self, class_name, parent=None, name=""):
        if class_name not in WIDGETS:
            return super().createWidget(class_name, parent, name)
        widget = getattr(widgets, class_name)(parent)
        widget.setObjectName(name)
        return widget


class _QFile:
    ReadOnly = QtCore.QIODevice.OpenModeFlag.ReadOnly

    def __new__(cls, path):
        return wrap_object(QtCore.QFile(path))


def _create_qt_module():
    def getSaveFileName(parent, caption, directory, filters, /):
        assert isinstance(unwrap_object(parent), QtWidgets.QWidget)
        return slicer.app.save_dialog_path  # PythonQt returns only the path, whereas PySide returns a pair.

    qt = types.ModuleType("qt")
    qt.QTimer, qt.QUiLoader, qt.QFile = lambda: wrap_object(QtCore.QTimer()), lambda: wrap_object(QUiLoader()), _QFile
    qt.QFileDialog = types.SimpleNamespace(getSaveFileName=getSaveFileName)
    qt.Qt = types.SimpleNamespace(WaitCursor=QtCore.Qt.CursorShape.WaitCursor)
    cursor_calls = ("setOverrideCursor", "restoreOverrideCursor")
    qt.QApplication = types.SimpleNamespace(**{name: getattr(QtWidgets.QApplication, name) for name in cursor_calls})
    return qt


def _record_error(error_type, error, error_traceback):
    SWALLOWED_ERRORS.append("".join(traceback.format_exception(error)))
    sys.__excepthook__(error_type, error, error_traceback)


def start_application(logic, module_directories):
    """Create ``slicer.app`` and ``qt``, and load the modules. No display is needed."""
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    QtWidgets.QApplication.instance() or QtWidgets.QApplication([])
    application = slicer.app = Application(logic)
    sys.modules["qt"], sys.modules["slicer.ScriptedLoadableModule"] = _create_qt_module(), scripted
    slicer.qSlicerScriptedLoadableModuleWidget = slicer.qSlicerScriptedLoadableModule = Module
    slicer.modules.sequences.showSequenceBrowser = lambda browser, /: setattr(application, "toolbar_browser", browser)
    # VTK prints an exception in an observer through this hook, and continues.
    sys.excepthook = _record_error
    application.load_modules(module_directories)
    return application
