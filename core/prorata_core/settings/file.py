"""Reading `prorata.yaml`, and saying in one line what is wrong with it."""

import difflib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, ProrataError, quoted
from prorata_core.settings.cluster import Settings
from prorata_core.settings.fields import Section


def load_settings(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(limits.SETTINGS_FILE_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > limits.SETTINGS_FILE_BYTES:
        raise OverLimit(f"{path} is over {limits.SETTINGS_FILE_BYTES >> 20} MiB; is it settings?")
    try:
        return parse_settings(_parse_yaml(content), path.absolute().parent)
    except ProrataError as error:
        raise type(error)(f"{path}: {error}") from None


def parse_settings(typed: object, directory: Path | None = None) -> Settings:
    """From what YAML would give. Relative paths start at `directory`."""
    try:
        return Settings.model_validate(typed, context={"directory": directory or Path.cwd()})
    except ValidationError as error:
        # A misspelt key explains the missing one that comes with it.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise Invalid(_describe(first)) from None


def _parse_yaml(content: bytes) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(content)
    except MarkedYAMLError as error:
        problem = str(error.problem).partition(" with value")[0]
        fix = "keep one" if "duplicate key" in problem else "check the indentation and brackets"
        if "\\t" in problem:
            fix = "indent with spaces, not tabs"
        raise Invalid(f"line {error.problem_mark.line + 1}: {problem}; {fix}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise Invalid(f"{cause}; save it as plain YAML in UTF-8") from None


def _describe(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(path[-1].lower(), _known_keys() - {path[-1]}, n=1)
        fix = f"did you mean {close[0]}?" if close else "remove it, or check its indentation"
        return f"unknown key {quoted('.'.join(path), 120)}; {fix}"
    if error["type"] == "missing":
        return f"{'.'.join(path)} is missing; add it"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        expected = error["msg"].replace("Input should", "should").partition(" or instance of")[0]
        problem = f"{expected}, not {quoted(str(error['input']))}"
    where = " ".join(".".join(path).split())
    return f"{where}: {problem}" if where else problem


def _known_keys(section: type[Section] = Section) -> set[str]:
    return set(section.model_fields).union(*map(_known_keys, section.__subclasses__()))
