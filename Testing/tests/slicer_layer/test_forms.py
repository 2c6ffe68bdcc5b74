"""The Designer forms as XML, and the strictness of the stand-ins that load them."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from PySide6 import QtCore, QtWidgets

from regsure.jobs.registry import load_job
from stand_ins import widgets
from stand_ins.allowed_members import WIDGETS, list_members
from stand_ins.application import MODULES
from stand_ins.pythonqt import SWALLOWED_ERRORS, wrap_object

ROOT = Path(__file__).resolve().parents[3]
FORMS = [*(ROOT / name / "Resources" / "UI" / f"{name}.ui" for name in MODULES), *(ROOT / "src").rglob("*.ui")]
CLASSES_WITHOUT_TOOLTIP = ("QWidget", "QLabel", "QProgressBar", "ctkCollapsibleButton")


@pytest.mark.parametrize("path", FORMS, ids=lambda path: path.stem)
def test_form_is_valid_in_qt_5_and_qt_6(path):
    form = ElementTree.parse(path).getroot()
    custom_classes = {element.findtext("class") for element in form.iter("customwidget")}
    for widget in form.iter("widget"):
        class_name, name = widget.get("class"), widget.get("name")
        properties = {element.get("name"): element[0] for element in widget.findall("property")}
        member_lists = list(list_members(class_name))
        meta_object = getattr(QtWidgets, member_lists[-1].base if member_lists else class_name).staticMetaObject
        assert class_name in custom_classes or class_name not in WIDGETS
        for key in properties:  # Qt would accept a misspelt property as a dynamic one.
            is_custom_property = any(key in members.properties for members in member_lists)
            assert is_custom_property or meta_object.indexOfProperty(key) >= 0, (name, key)
        assert class_name in CLASSES_WITHOUT_TOOLTIP or properties["toolTip"].text, name
        if class_name == "QLabel" and "text" not in properties:  # It will show text from the user.
            assert properties["textFormat"].text == "Qt::PlainText"
    names = [element.get("name") for element in form.iter() if element.tag in ("widget", "layout")]
    assert len(set(names)) == len(names)
    # Qt 5 ignores the three-part enumerators that Qt 6 Designer writes.
    enumerators = [element.text for tag in ("enum", "set") for element in form.iter(tag)]
    assert all(text.count("::") == text.count("|") + 1 for text in enumerators)


@pytest.mark.parametrize(
    ("module_name", "job_name", "names"),
    [("RegOverlap", "quality", ["samples", "modes", "radius"]), ("GroupwiseReg", "elastic", ["smoothness"])],
)
def test_form_defaults_equal_the_librarys(module_name, job_name, names):
    form = ElementTree.parse(FORMS[MODULES.index(module_name)])
    defaults = {flag.name: flag.default for flag in load_job(job_name).flags}
    for name in names:
        assert float(form.findtext(f".//widget[@name='{name}']/property[@name='value']/*")) == defaults[name]


def test_stand_in_refuses_what_pythonqt_refuses(application):
    selector, line_edit = wrap_object(widgets.qMRMLNodeComboBox()), wrap_object(QtWidgets.QLineEdit())
    for error_type, invalid_call in (
        (TypeError, lambda: line_edit.text()),
        (TypeError, lambda: wrap_object(QtCore.QTimer()).start(msec=5)),
        (AttributeError, lambda: selector.setNodeTypes([])),
        (AttributeError, lambda: selector.nodes),
        (AttributeError, lambda: setattr(line_edit, "new_attribute", 1)),
        (AttributeError, lambda: setattr(line_edit, "text", None)),
    ):
        with pytest.raises(error_type):
            invalid_call()
    assert not selector.connect("currentNodeChanged(vtkMRMLNode)", print) and "no signal" in SWALLOWED_ERRORS.pop()
    assert line_edit.connect("textChanged(QString)", lambda divisor=1: 1 / divisor)
    line_edit.text = "The signal's argument replaces the default."
    assert "TypeError" in SWALLOWED_ERRORS.pop()


@pytest.mark.parametrize(("module_name", "mode"), [("RegOverlap", "segments"), ("GroupwiseReg", "atlas")])
def test_demo_data_complete_the_tasks_that_have_no_self_test(open_panel, module_name, mode):
    panel = open_panel(module_name)
    panel.setValues(mode=mode)
    assert not panel.sharedUi.applyButton.enabled
    panel.ui.demoButton.click()
    assert panel.sharedUi.applyButton.enabled, panel.sharedUi.statusLabel.text
