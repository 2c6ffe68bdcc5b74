"""Code shared by the three modules' entry files. Slicer imports it at start-up, so it imports nothing slow."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleTest, ScriptedLoadableModuleWidget


def describeModule(module: Any, title: str, helpText: str) -> None:
    """Set the metadata that Slicer shows for a module."""
    module.title = title
    module.categories = ["Registration"]
    module.dependencies = ["Colors", "Markups", "Plots", "Segmentations", "Sequences", "Tables"]
    module.contributors = ["The RegSure contributors"]
    module.helpText = helpText + "<p>For research use. Not a medical device.</p>"
    module.acknowledgementText = "Part of RegSure, under the Apache License 2.0."


class SceneMethod:
    """A method of a logic class that calls a function of ``regsure.scene`` on the application's scene.

    The method has the function's signature and docstring, so ``help()`` lists every option. The function's module is
    imported on first access, because importing SimpleITK would slow Slicer's start-up.

    Parameters
    ----------
    moduleName, functionName : str
        The function, whose first parameter is the scene.
    model : str, optional
        Replaces the default of the function's parameter ``model``.
    """

    def __init__(self, moduleName: str, functionName: str, model: str | None = None) -> None:
        self._moduleName = moduleName
        self._functionName = functionName
        self._defaults = {} if model is None else {"model": model}

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        """Replace this descriptor with an ordinary method, and return that."""
        setattr(self._owner, self._name, self._createMethod())
        method: Callable[..., Any] = getattr(self._owner if instance is None else instance, self._name)
        return method

    def _createMethod(self) -> Callable[..., Any]:
        function = getattr(importlib.import_module(f"regsure.scene.{self._moduleName}"), self._functionName)
        functionWithDefaults = functools.partial(function, **self._defaults)

        def callOnScene(_logic: Any, /, *args: Any, **kwargs: Any) -> Any:
            return functionWithDefaults(slicer.mrmlScene, *args, **kwargs)

        signature = inspect.signature(functionWithDefaults)
        parameters = list(signature.parameters.values())
        parameters[0] = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        callOnScene.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        callOnScene.__name__, callOnScene.__doc__ = self._name, function.__doc__
        callOnScene.__qualname__ = f"{self._owner.__name__}.{self._name}"
        return callOnScene


class PanelWidget(ScriptedLoadableModuleWidget):
    """Forwards Slicer's calls to the ``panel`` that a module's ``setup`` creates."""

    panel: Any = None

    def enter(self) -> None:
        self.panel.updateWidgets()

    def cleanup(self) -> None:
        if self.panel is not None:
            self.panel.close()


class PanelTest(ScriptedLoadableModuleTest):
    """Base class of the self-tests, which operate a panel through its buttons. They close the scene."""

    def applyToDemo(self, moduleName: str, **formValues: Any) -> dict[str, Any]:
        """Set ``formValues``, click Load demo data and Apply, and return the result's nodes by key."""
        slicer.mrmlScene.Clear(0)
        panel = slicer.util.getModuleWidget(moduleName).panel
        panel.setValues(**formValues)
        panel.ui.demoButton.click()
        self.assertTrue(panel.sharedUi.applyButton.enabled, panel.sharedUi.statusLabel.text)
        panel.sharedUi.applyButton.click()
        panel.jobController.waitForJob()
        nodes: dict[str, Any] = panel.resultView.getNodes()
        self.assertIn("report", nodes, panel.sharedUi.statusLabel.text)
        return nodes
