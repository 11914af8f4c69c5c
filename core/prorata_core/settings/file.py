"""Reading `prorata.yaml`, and saying in one line what is wrong with it."""

import difflib
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from prorata_core import limits
from prorata_core.errors import Invalid, ProrataError, quoted
from prorata_core.settings.cluster import Settings
from prorata_core.settings.fields import Section
from prorata_core.store_url import without_passwords
from prorata_core.user_files import read_user_file
from prorata_core.yaml_files import hint_for, parse_yaml

_IN_YAML_WORDS = {
    "a valid dictionary": "keys with values",
    "a valid tuple": "a list",
    "a valid string": "text",
}


def load_settings(path: Path) -> Settings:
    content = read_user_file(path, limits.SETTINGS_FILE_BYTES, "settings")
    try:
        return parse_settings(parse_yaml(content), path.absolute().parent)
    except ProrataError as error:
        raise type(error)(f"{path}: {error}{hint_for(content)}") from None


def parse_settings(typed: object, directory: Path | None = None) -> Settings:
    """Check the settings that YAML would give. Relative paths start at `directory`."""
    try:
        return Settings.model_validate(typed, context={"directory": directory or Path.cwd()})
    except ValidationError as error:
        # A misspelt key explains the missing one that comes with it.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise Invalid(_describe(first)) from None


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
