"""Reading `prorata.yaml`, and saying in one line what is wrong with it."""

import difflib
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, ProrataError, quoted
from prorata_core.settings.cluster import Settings
from prorata_core.settings.fields import Section
from prorata_core.store_url import without_passwords
from prorata_core.user_files import read_user_file

# Aliases can make a small file stand for any number of values.
_MOST_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 16
_MOST_BITS = 1_000
# The parser takes seconds over a run of open brackets before it finds them too deep.
_ENDLESS_BRACKETS = re.compile(rb"(?:[\[{]\s*){64}")
_TOO_DEEP = "it is nested too deeply; check its brackets and aliases"

_YAML_FIXES = {
    "duplicate key": "keep one",
    "\\t": "indent with spaces, not tabs",
    "`": "remove the ``` lines",
    "alias": "put quotes round a name that starts with *",
    "another document": "remove the ---, so that there is one",
}
_IN_YAML_WORDS = {
    "a valid dictionary": "keys with values",
    "a valid tuple": "a list",
    "a valid string": "text",
}


def load_settings(path: Path) -> Settings:
    content = read_user_file(path, limits.SETTINGS_FILE_BYTES, "settings")
    try:
        return parse_settings(_parse_yaml(content), path.absolute().parent)
    except ProrataError as error:
        pasted = "\N{NO-BREAK SPACE}".encode() in content
        hint = " (it has non-breaking spaces; type plain ones)" * pasted
        raise type(error)(f"{path}: {error}{hint}") from None


def parse_settings(typed: object, directory: Path | None = None) -> Settings:
    """Check the settings that YAML would give. Relative paths start at `directory`."""
    try:
        return Settings.model_validate(typed, context={"directory": directory or Path.cwd()})
    except ValidationError as error:
        # A misspelt key explains the missing one that comes with it.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise Invalid(_describe(first)) from None


def _parse_yaml(content: bytes) -> Any:
    if _ENDLESS_BRACKETS.search(content):
        raise Invalid(_TOO_DEEP)
    yaml = YAML(typ="safe", pure=True)
    try:
        if (document := yaml.compose(content)) is None:
            return None
        # Constructing it copies what is merged, so it is measured first.
        _expanded_size(document, {})
        return _with_text_keys(yaml.constructor.construct_document(document))
    except MarkedYAMLError as error:
        problem = str(error.problem).partition(" with value")[0].removeprefix("but ")
        fixes = (fix for symptom, fix in _YAML_FIXES.items() if symptom in problem)
        fix = next(fixes, "check the indentation and brackets")
        raise Invalid(f"line {error.problem_mark.line + 1}: {problem}; {fix}") from None
    except RecursionError:
        raise Invalid(_TOO_DEEP) from None
    except (YAMLError, ValueError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise Invalid(f"{cause}; save it as plain YAML in UTF-8") from None


def _expanded_size(node: Node, known: dict[int, int]) -> int:
    """How many values it stands for, with long text as several. Each node is measured once."""
    if id(node) not in known:
        if isinstance(node, MappingNode):
            size = sum(
                _expanded_size(k, known) + _expanded_size(v, known) - 1 for k, v in node.value
            )
        elif isinstance(node, SequenceNode):
            size = sum(_expanded_size(item, known) for item in node.value)
        else:
            size = len(node.value) // _CHARACTERS_PER_VALUE
        if size > _MOST_VALUES:
            raise OverLimit(
                f"line {node.start_mark.line + 1}: with its aliases and merges it makes over "
                f"{_MOST_VALUES:,} values; write fewer"
            )
        known[id(node)] = 1 + size
    return known[id(node)]


def _with_text_keys(value: Any) -> Any:
    """Make every key text, since YAML reads a role called 2024 as a number."""
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text_keys(item) for item in value]
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise Invalid("a number is too long")
    return value


def _describe(error: ErrorDetails) -> str:
    path = [without_passwords(str(part)) for part in error["loc"] if part != "[key]"]
    if error["type"] == "extra_forbidden":
        return f"unknown key {quoted('.'.join(path), 120)}; {_fix_for_key(path[-1])}"
    if error["type"] == "missing":
        return f"{'.'.join(path)} is missing; add it"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        expected = error["msg"].replace("Input should", "should").partition(" or instance of")[0]
        for pydantic_words, words in _IN_YAML_WORDS.items():
            expected = expected.replace(pydantic_words, words)
        problem = f"{expected}, not {quoted(without_passwords(str(error['input'])))}"
    where = " ".join(".".join(path).split())
    return f"{where}: {problem}" if where else problem


def _fix_for_key(key: str) -> str:
    if ":" in key:
        return "put a space after the colon"
    if key in _known_keys():
        return "it belongs in another section, so check its indentation"
    close = difflib.get_close_matches(key.lower(), _known_keys(), n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else "remove it, or check its indentation"


def _known_keys(section: type[Section] = Section) -> set[str]:
    return set(section.model_fields).union(*map(_known_keys, section.__subclasses__()))
