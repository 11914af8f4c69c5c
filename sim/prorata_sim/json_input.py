"""Reading a JSON file into a model, with one line for whatever is wrong with it."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit
from prorata_core.user_files import read_user_file

Model = TypeVar("Model")


def read_json(path: Path, model: TypeAdapter[Model], what: str) -> Model:
    """`what` says what the file should be, such as "a scenario"."""
    content = read_user_file(path, limits.MESSAGE_BYTES, what)
    if content.count(b",") >= limits.JSON_FILE_VALUES:
        raise OverLimit(f"{path} has over {limits.JSON_FILE_VALUES:,} values; is it {what}?")
    try:
        return model.validate_python(json.loads(content, object_pairs_hook=_without_repeats))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        raise Invalid(f"{path} is not {what}: {where.lstrip('.') or 'top'}: {problem}") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is given twice; keep one")
        members[key] = value
    return members
