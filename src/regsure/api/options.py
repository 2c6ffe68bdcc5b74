"""The options of a public function, derived from its signature and docstring.

An option is declared once. Its type and default are the parameter's. Its choices and range are an `Option` in
``Annotated``. Its help text is the first sentence of its entry under ``Parameters`` in the docstring. Validation, the
command's flags and the list of protected input files all follow from that.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import os
import re
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Concatenate, Literal

import SimpleITK as sitk

from ..core.errors import InputError, convert_allocation_errors
from ..core.validation import validate_choice
from ..files.paths import split_selectors
from ..results.base import Result

type OptionKind = Literal["image", "transform", "file", "text", "float", "int", "flag"]

FILE_KINDS = ("image", "transform", "file")
# The first of these types that an annotation contains gives the option's kind.
KIND_BY_TYPE: dict[type, OptionKind] = {
    sitk.Transform: "transform",
    sitk.Image: "image",
    os.PathLike: "file",
    Path: "file",
    str: "text",
    float: "float",
    int: "int",
    bool: "flag",
}


# Without `eq`, because Python 3.12 hashes `Annotated[...] | None` and `choices` can be a dict.
@dataclass(frozen=True, kw_only=True, eq=False)
class Option:
    """What a parameter's type does not say, as in ``Annotated[float, Option(minimum=0.01, maximum=100)]``.

    Attributes
    ----------
    choices : collection of str, optional
        The allowed values. Case and separators are normalised, so ``"Local NCC"`` arrives as ``"local-ncc"``.
    minimum, maximum : float
        The range of a number. NaN and infinity are always refused.
    exclusive : bool
        Whether the range leaves out its ends.
    flag : str, optional
        The name on the command line, if it is not the parameter's. A ``bool`` that is true by default gets a flag
        that turns it off, by default ``no_{name}``.
    positional : bool, optional
        Whether it is a positional argument of the command. By default it is if it is required and not keyword-only.
    on_command_line : bool
        ``False`` keeps the parameter off the command line. So does a type without a kind, such as a callable.
    kind, many : optional
        Override the kind, and whether the flag takes several values, which otherwise follow from the type.
    parse : callable, optional
        Converts each value that is typed on the command line.
    """

    choices: Collection[str] | None = None
    minimum: float = -math.inf
    maximum: float = math.inf
    exclusive: bool = False
    flag: str | None = None
    positional: bool | None = None
    on_command_line: bool = True
    kind: OptionKind | None = None
    many: bool | None = None
    parse: Callable[[str], Any] | None = None


@dataclass(frozen=True, kw_only=True)
class OptionSpec(Option):
    """One parameter of a public function, with all that is declared about it.

    Attributes
    ----------
    required : bool
        Whether it has no default.
    accepts_none : bool
        Whether its type includes ``None``.
    paired : bool
        Whether it is a ``(fixed, moving)`` tuple, which has the two flags ``fixed_{name}`` and ``moving_{name}``.
    """

    name: str
    help: str
    default: Any = None
    required: bool = False
    paired: bool = False
    accepts_none: bool = False

    def validate_value(self, value: Any) -> Any:
        """Return ``value`` in its normal form, or raise `InputError`."""
        if value is None and (self.default is None or self.accepts_none):
            return None
        if self.choices is not None:
            return validate_choice(self.name, value, self.choices)
        if self.kind in ("float", "int") and not self.many:
            self._validate_number(value)
        if self.paired and (isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2):
            raise InputError(f"`{self.name}` must be a pair. Give (fixed {self.name}, moving {self.name}).")
        return value

    def _validate_number(self, value: Any) -> None:
        expected = "an integer" if self.kind == "int" else "a number"
        if isinstance(value, numbers.Integral if self.kind == "int" else numbers.Real) and math.isfinite(value):
            is_on_limit = value in (self.minimum, self.maximum)
            if self.minimum <= float(value) <= self.maximum and not (self.exclusive and is_on_limit):
                return
        raise InputError(f"`{self.name}` is {value!r}. Give {expected} {self._format_range()}".rstrip() + ".")

    def format_help(self) -> str:
        """Return the help text, followed by the allowed values and the default."""
        sentences = [self.help]
        if self.choices is not None:
            sentences.append(f"One of: {', '.join(self.choices)}.")
        if allowed_range := self._format_range():
            sentences.append(f"A value {allowed_range}.")
        if self.default is not None and self.kind != "flag":
            sentences.append(f"Default: {self.default}.")
        return " ".join(sentences)

    def _format_range(self) -> str:
        """Describe the allowed range, or return an empty string if there is no limit."""
        lower, upper = ("above", "below") if self.exclusive else ("of at least", "of at most")
        if math.isfinite(self.minimum) and math.isfinite(self.maximum) and not self.exclusive:
            return f"from {self.minimum:g} to {self.maximum:g}"
        limits = ((lower, self.minimum), (upper, self.maximum))
        return " and ".join(f"{relation} {limit:g}" for relation, limit in limits if math.isfinite(limit))


def validate_options[**Parameters, Returned](
    function: Callable[Parameters, Returned],
) -> Callable[Parameters, Returned]:
    """Decorate a public function, so that it validates its options before any work.

    A failed allocation in ITK becomes ``MemoryError``. A returned `Result` learns the paths among the arguments, which
    its ``save`` then never replaces.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_validated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        call.arguments.update(validate_arguments(call_validated, call.arguments))
        input_paths = list_input_paths(call_validated, call.arguments)
        with convert_allocation_errors():
            result = function(*call.args, **call.kwargs)
        if isinstance(result, Result):
            return replace(result, input_paths=(*result.input_paths, *input_paths))
        return result

    return call_validated


def fix_first_argument[**Parameters, Returned](
    function: Callable[Concatenate[str, Parameters], Returned], value: str, *, name: str
) -> Callable[Parameters, Returned]:
    """Derive a public function ``name`` from ``function``, so that several functions share one list of options.

    ``value`` also replaces the first parameter's name, in braces, in the docstring.
    """

    @functools.wraps(function)
    def call_with_value(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        return function(value, *args, **kwargs)

    signature = inspect.signature(function)
    first_parameter, *other_parameters = signature.parameters.values()
    call_with_value.__name__ = call_with_value.__qualname__ = name
    call_with_value.__doc__ = (function.__doc__ or "").replace(f"{{{first_parameter.name}}}", value)
    call_with_value.__signature__ = signature.replace(parameters=other_parameters)  # type: ignore[attr-defined]
    return call_with_value


def reject_unused_options(function: Callable[..., Any], condition: str, **arguments: Any) -> None:
    """Raise `InputError` if one of ``arguments``, which have no effect under ``condition``, is not at its default."""
    for option in list_options(function):
        if arguments.get(option.name, option.default) != option.default:
            value = arguments[option.name]
            raise InputError(f"`{option.name}` is {value!r}, but it has no effect {condition}. Leave it out.")


def validate_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword ``arguments`` of ``function`` in their normal form, or raise `InputError`."""
    options = {option.name: option for option in list_options(function)}
    validated = {}
    for name, value in arguments.items():
        if name in options and options[name].kind in FILE_KINDS and isinstance(value, Iterator):
            value = list(value)  # Listing its paths would otherwise exhaust it.
        validated[name] = options[name].validate_value(value) if name in options else value
    return validated


def list_input_paths(function: Callable[..., Any], arguments: Mapping[str, Any]) -> list[Path]:
    """Return the absolute path of each file or directory among the keyword ``arguments`` of ``function``."""
    names = [option.name for option in list_options(function) if option.kind in FILE_KINDS]
    return list(_find_paths([arguments.get(name) for name in names if name not in ("checkpoint", "output")]))


def _find_paths(value: Any) -> Iterator[Path]:
    if isinstance(value, str | os.PathLike):
        yield split_selectors(value)[0].absolute()
        if prefix := re.match(r"([a-z-]{2,}:)+", str(value)):  # A transform's path can follow `inverse:` or a format.
            yield Path(str(value)[prefix.end() :]).absolute()
    elif isinstance(value, Result):
        yield from value.input_paths
        if value.stored is not None:
            yield value.stored.record_path
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(item)


@functools.cache
def list_options(function: Callable[..., Any]) -> tuple[OptionSpec, ...]:
    """Return the declaration of each parameter of ``function``, in order."""
    annotations = typing.get_type_hints(inspect.unwrap(function), include_extras=True)
    help_texts = _parse_help_texts(inspect.getdoc(function) or "")
    options = []
    for name, parameter in inspect.signature(function).parameters.items():
        members = list(_list_union_members(annotations[name]))
        declared = next((member for member in members if isinstance(member, Option)), Option())
        contained_types = set(_list_contained_types(annotations[name]))
        inferred_kind = next((kind for value_type, kind in KIND_BY_TYPE.items() if value_type in contained_types), None)
        required = parameter.default is parameter.empty
        is_positional = required and parameter.kind is not parameter.KEYWORD_ONLY
        inferred: dict[str, Any] = {
            "kind": declared.kind or inferred_kind,
            "many": any(map(_is_list_of_values, members)) if declared.many is None else declared.many,
            "default": None if required else parameter.default,
            "required": required,
            "accepts_none": type(None) in members,
            "positional": is_positional if declared.positional is None else declared.positional,
            "paired": all(typing.get_origin(member) is tuple for member in members if _is_value_type(member)),
        }
        options.append(OptionSpec(name=name, help=help_texts.get(name, ""), **(vars(declared) | inferred)))
    return tuple(options)


def _list_union_members(annotation: Any) -> Iterator[Any]:
    """Yield the alternatives of a type, and any `Option` that annotates it."""
    if isinstance(annotation, typing.TypeAliasType):
        yield from _list_union_members(annotation.__value__)
    elif typing.get_origin(annotation) in (Annotated, typing.Union, UnionType):
        for argument in typing.get_args(annotation):
            yield from _list_union_members(argument)
    else:
        yield annotation


def _is_value_type(member: Any) -> bool:
    return member is not type(None) and not isinstance(member, Option)


def _list_contained_types(annotation: Any) -> Iterator[Any]:
    """Yield the alternatives of a type and, recursively, the types of the items of its containers."""
    for member in filter(_is_value_type, _list_union_members(annotation)):
        origin = typing.get_origin(member)
        yield origin or member
        if origin in (Sequence, Iterable, list, tuple):
            for argument in typing.get_args(member):
                yield from _list_contained_types(argument)


def _is_list_of_values(member: Any) -> bool:
    """Return whether ``member`` is a sequence of values that can be typed. A sequence of points is one value."""
    if typing.get_origin(member) not in (Sequence, Iterable, list):
        return False
    item_types = filter(_is_value_type, _list_union_members(typing.get_args(member)[0]))
    return any((typing.get_origin(item_type) or item_type) in KIND_BY_TYPE for item_type in item_types)


def _parse_help_texts(docstring: str) -> dict[str, str]:
    """Return the first sentence of each entry in the ``Parameters`` section of a NumPy-style docstring."""
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w[\w ]*\n---|\Z)", docstring, re.MULTILINE | re.DOTALL)
    help_texts: dict[str, str] = {}
    for names, description in re.findall(
        r"^(\w[\w, ]*?)(?: :.*)?\n((?: +.*\n?)+)", section[1] if section else "", re.M
    ):
        sentence = re.split(r"(?<=\.) (?=[A-Z`])", " ".join(description.split()))[0].replace("`", "")
        help_texts |= dict.fromkeys(names.split(", "), sentence)
    return help_texts
