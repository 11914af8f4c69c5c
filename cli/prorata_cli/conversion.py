"""Sparing a command the import of pydantic, which takes as long as that of gRPC.

Typer hands every parameter to pydantic, even one that was not given. Most have nothing to convert.
"""

import re
from collections.abc import Callable
from functools import partial
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

_DIGITS = re.compile("[0-9]{1,9}")


def convert_only_as_needed(command: Any) -> None:
    """Let values that have their parameter's type already pass, in a command and those below it."""
    hints = get_type_hints(command.callback) if command.callback else {}
    for parameter in command.params:
        if parameter.name in hints and not parameter.callback:
            hint = hints[parameter.name]
            types = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
            parameter.process_value = partial(_process, parameter.process_value, types)
            if int in types and parameter.min is None and parameter.max is None:
                parameter.process_value = partial(_read_digits, parameter.process_value)
    command.get_help_option = partial(_help_option, command.get_help_option)
    for below in getattr(command, "commands", {}).values():
        convert_only_as_needed(below)


def _process(convert: Callable[..., Any], types: tuple[Any, ...], context: Any, value: Any) -> Any:
    is_texts = list[str] in types and isinstance(value, list | tuple) and value
    return value if is_texts or type(value) in types else convert(context, value)


def _read_digits(process: Callable[..., Any], context: Any, value: Any) -> Any:
    is_plain = isinstance(value, str) and _DIGITS.fullmatch(value)
    return process(context, int(value) if is_plain else value)


def _help_option(make: Callable[..., Any], context: Any) -> Any:
    """Typer lets a flag pass that is False, but --help starts as None."""
    if option := make(context):
        option.default = False
    return option
