"""Fixtures for the tests that need slicer-core or Qt, which run on Slicer's Python version only."""

import tempfile

import pytest
import slicer

from slicer_scene import start_scene
from stand_ins.application import MODULES, start_application
from stand_ins.pythonqt import SWALLOWED_ERRORS


@pytest.fixture(scope="session")
def application_logic(tmp_path_factory):
    return start_scene(tmp_path_factory.mktemp("slicer-cache"))


@pytest.fixture
def scene(application_logic):
    """The real MRML scene, cleared after each test."""
    scene = application_logic.GetMRMLScene()
    yield scene
    scene.Clear(0)


@pytest.fixture(scope="module")
def application(application_logic, pytestconfig):
    """The stand-in for Slicer's application, with the checkout's three modules loaded."""
    application = start_application(application_logic, [pytestconfig.rootpath / name for name in MODULES])
    yield application
    application.stop()


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """Replaces the system's temporary directory, so that a test can list what a worker leaves there."""
    directory = tmp_path / "tëmporary files"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def open_panel(application, scene, temporary_directory):
    """Returns a module's panel. The test fails on any error that Slicer would only print, and on any leftover file."""
    yield lambda module_name: slicer.util.getModuleWidget(module_name).panel
    for module in application.modules.values():
        module.unload()
    errors = SWALLOWED_ERRORS.copy()
    SWALLOWED_ERRORS.clear()
    assert not errors
    assert not list(temporary_directory.glob("regsure-*"))
