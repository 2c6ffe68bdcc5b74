"""The only names that the panels may use, beyond the properties and signals that Qt itself declares.

PythonQt gives a CTK or qMRML class just its properties, public slots, signals and invokable methods. These are the few
that the panels use. Each was checked against the class's header: check a new one there too.
"""

from typing import NamedTuple


class WidgetMembers(NamedTuple):
    base: str
    properties: dict  # With the values that the constructor sets.
    methods: tuple = ()
    signals: tuple = ()


WIDGETS = {
    "qMRMLNodeComboBox": WidgetMembers(
        "QWidget",
        {
            "nodeTypes": [],
            "showChildNodeTypes": True,
            "showHidden": False,
            "noneEnabled": False,
            "noneDisplay": "None",
            "addEnabled": True,
            "removeEnabled": True,
        },
        ("currentNode", "setCurrentNode", "setMRMLScene"),
        ("currentNodeChanged(vtkMRMLNode*)",),
    ),
    "qMRMLCheckableNodeComboBox": WidgetMembers(
        "qMRMLNodeComboBox", {}, ("check", "uncheck", "checkedNodes", "uncheckedNodes"), ("checkedNodesChanged()",)
    ),
    "qMRMLTableView": WidgetMembers("QTableView", {}, ("setMRMLTableNode", "mrmlTableNode")),
    "ctkCollapsibleButton": WidgetMembers("QAbstractButton", {"collapsed": False}),
    "ctkPathLineEdit": WidgetMembers(
        "QWidget",
        {"currentPath": "", "showHistoryButton": True, "filters": ""},
        signals=("currentPathChanged(QString)",),
    ),
}

# Methods of plain Qt classes, each found in PythonQt's generated wrappers or among the class's slots.
QT_METHODS = {
    "QObject": ("children",),
    "QAbstractButton": ("click",),
    "QBoxLayout": ("addWidget",),
    "QComboBox": ("addItem", "clear", "itemText"),
    "QTimer": ("start", "stop"),
    "QFile": ("exists", "open"),
    "QUiLoader": ("load",),
}


def list_members(class_name):
    """Yield a stand-in's own members, then those that it inherits from other stand-ins."""
    while class_name in WIDGETS:
        yield WIDGETS[class_name]
        class_name = WIDGETS[class_name].base
