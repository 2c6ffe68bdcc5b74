"""Proxies that make PySide objects behave as strictly as PythonQt's do."""

import inspect
import traceback

from PySide6 import QtCore

from stand_ins.allowed_members import QT_METHODS, list_members

SWALLOWED_ERRORS = []
"""Errors that PythonQt only prints: a connection to an unknown signal, or an exception in a handler."""

_PROPERTY_TYPES = {"bool": bool, "int": int, "double": int | float, "QString": str}


def wrap_object(value):
    if isinstance(value, list):
        return tuple(map(wrap_object, value))
    return PythonQtProxy(value) if isinstance(value, QtCore.QObject) else value


def unwrap_object(value):
    return object.__getattribute__(value, "_target") if isinstance(value, PythonQtProxy) else value


def _list_allowed_names(target, member_kind):
    """Return the allowed properties, methods or signals of a CTK or qMRML stand-in."""
    return [name for members in list_members(type(target).__name__) for name in getattr(members, member_kind)]


def _find_qt_class(target):
    return next(cls for cls in type(target).__mro__ if cls.__module__.startswith("PySide6"))


def _find_meta_property(target, name):
    meta = _find_qt_class(target).staticMetaObject
    index = meta.indexOfProperty(name)
    return meta.property(index) if index >= 0 else None


class PythonQtProxy:
    """A property is a value, never a call. There are no keyword arguments, and no new attributes."""

    def __init__(self, target):
        object.__setattr__(self, "_target", target)

    def __getattr__(self, name):
        target = unwrap_object(self)
        if name == "name":
            return target.objectName()
        if _find_meta_property(target, name) or name in _list_allowed_names(target, "properties"):
            return target.property(name)
        qt_methods = [method for cls in type(target).__mro__ for method in QT_METHODS.get(cls.__name__, ())]
        if name in qt_methods or name in _list_allowed_names(target, "methods"):
            return lambda *arguments: wrap_object(getattr(target, name)(*map(unwrap_object, arguments)))
        raise AttributeError(f"{type(target).__name__} has no allowed member {name!r}")

    def __setattr__(self, name, value):
        target = unwrap_object(self)
        if (meta_property := _find_meta_property(target, name)) is not None:
            is_valid = meta_property.isWritable() and isinstance(value, _PROPERTY_TYPES[meta_property.typeName()])
        else:
            is_valid = name in _list_allowed_names(target, "properties") and type(value) is type(target.property(name))
        if not is_valid:
            raise AttributeError(f"{type(target).__name__}.{name} cannot be set to {value!r}")
        target.setProperty(name, value)

    def connect(self, signature, handler):
        target = unwrap_object(self)
        parameter_count = len(inspect.signature(handler).parameters)

        def call_handler(*arguments):
            try:
                handler(*arguments[:parameter_count])
            except Exception:
                SWALLOWED_ERRORS.append(traceback.format_exc())

        name, _, argument_types = signature.rstrip(")").partition("(")
        if signature in _list_allowed_names(target, "signals"):
            getattr(target, name).connect(call_handler)
        elif _find_qt_class(target).staticMetaObject.indexOfSignal(signature) >= 0:
            getattr(target, name).connect(
                (lambda value: call_handler(value)) if argument_types else (lambda: call_handler())
            )
        else:
            SWALLOWED_ERRORS.append(f"{type(target).__name__} has no signal {signature}")
            return False
        return True
