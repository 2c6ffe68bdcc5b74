"""``slicer.ScriptedLoadableModule``: the base classes of a scripted module, limited to what the modules use."""

import unittest
from pathlib import Path

import slicer


class ModuleDescription:
    """The C++ object that holds a module's metadata."""

    __slots__ = ("acknowledgementText", "categories", "contributors", "dependencies", "helpText", "path", "title")


class ScriptedLoadableModule:
    def __init__(self, parent):
        self.parent, self.moduleName = parent, type(self).__name__


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        self.moduleName, self.layout = type(self).__name__.removesuffix("Widget"), parent

    def resourcePath(self, name):
        return str(Path(slicer.app.moduleManager().module(self.moduleName).path).parent / "Resources" / name)

    def setup(self):
        pass


class ScriptedLoadableModuleLogic:
    def getParameterNode(self):
        name, class_name = type(self).__name__.removesuffix("Logic"), "vtkMRMLScriptedModuleNode"
        if (node := slicer.mrmlScene.GetSingletonNode(name, class_name)) is None:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(name)
            node = slicer.mrmlScene.AddNode(node)
        node.SetAttribute("ModuleName", name)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    pass
