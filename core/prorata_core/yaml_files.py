"""Parsing YAML that a user has written, and saying in one line what is wrong with it."""

import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from prorata_core.errors import Invalid, OverLimit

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


class _TextConstructor(SafeConstructor):
    pass


for _tag in "bool", "int", "float", "timestamp", "value":
    _TextConstructor.add_constructor(
        f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str
    )


def hint_for(content: bytes) -> str:
    """What to add to any refusal of the file."""
    pasted = "\N{NO-BREAK SPACE}".encode() in content
    return " (it has non-breaking spaces; type plain ones)" * pasted


def parse_yaml(content: bytes, *, as_text: bool = False) -> Any:
    """With `as_text`, numbers, dates and booleans stay the text that was typed."""
    if _ENDLESS_BRACKETS.search(content):
        raise Invalid(_TOO_DEEP)
    yaml = YAML(typ="safe", pure=True)
    if as_text:
        yaml.Constructor = _TextConstructor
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
