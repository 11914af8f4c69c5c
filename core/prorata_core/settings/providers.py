"""The `providers` section."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.resources import Quantities
from prorata_core.settings.fields import FilePath, PositiveDuration, QuantitiesField, Section, Size
from prorata_core.units import MILLI, format_amount

DEFAULT_TIMEOUT_SECONDS = 30.0

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_KEYS_OF_TYPE = {
    "pool": {"resources", "tokens"},
    "directory": {"path", "capacity"},
    "command": {"command", "workdir"},
}
_OPTIONAL_KEYS = {"tokens", "workdir"}


def check_provider_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise Invalid(
            f"{quoted(name)} is not a provider's name; "
            "use up to 64 letters, digits and . _ -, starting with a letter or digit"
        )
    return name


def check_countable(amounts: Quantities) -> None:
    """What a numbered provider has must come in whole things."""
    for name, milli in amounts.items():
        if milli % MILLI:
            raise Invalid(f"{name} is {format_amount(milli)}; tokens are whole, so round it")
        if milli // MILLI > limits.RANGES_OR_SET_ITEMS:
            raise OverLimit(f"{name} has too many tokens; use at most {limits.RANGES_OR_SET_ITEMS}")


def _texts(typed: object) -> object:
    """One value stands for a list of one, and YAML's numbers and booleans for their text."""
    values = typed if isinstance(typed, list | tuple) else [typed]
    return [str(value).lower() if isinstance(value, int | float) else value for value in values]


def _argv(typed: object) -> object:
    return ["sh", "-c", typed] if isinstance(typed, str) and typed else _texts(typed or [])


Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]


class ProviderSettings(Section):
    name: Annotated[str, AfterValidator(check_provider_name)]
    type: Literal["pool", "directory", "command"]
    scope: Literal["local", "external"] | None = None
    """Without it a built-in provider is local, and a command is what it says that it is."""
    nodes: dict[str, Texts] = Field(default_factory=dict)
    """It runs on the nodes that have, for each label here, one of its values."""
    smallest_unit: QuantitiesField = Quantities()
    timeout: PositiveDuration = DEFAULT_TIMEOUT_SECONDS
    """How long a task waits for it to publish, and an operation for it to come back."""

    resources: QuantitiesField = Quantities()
    tokens: dict[str, Texts] = Field(default_factory=dict)
    """What tasks are told in place of the numbers 0, 1, ..., by resource."""

    path: Annotated[FilePath | None, BeforeValidator(lambda typed: typed or None)] = None
    capacity: Size = 0

    command: Annotated[tuple[str, ...], BeforeValidator(_argv)] = ()
    workdir: FilePath = Field(default=Path(), validate_default=True)

    def runs_on(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(label) in values for label, values in self.nodes.items())

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self._check_keys()
        check_countable(self.resources)
        if "disk" in self.resources:
            raise Invalid("a pool cannot hand out disk; use type: directory")
        for resource, names in self.tokens.items():
            self._check_tokens(resource, names)
        has = {"pool": set(self.resources), "directory": {"disk"}}.get(self.type)
        if has and (strangers := set(self.smallest_unit) - has):
            raise Invalid(f"{self.name} has no {min(strangers)}; take it out of smallest_unit")
        return self

    def _check_keys(self) -> None:
        for other, keys in _KEYS_OF_TYPE.items():
            if other != self.type and (misplaced := keys & self.model_fields_set):
                raise Invalid(f"{min(misplaced)} is for type: {other}; remove it from {self.name}")
        for key in sorted(_KEYS_OF_TYPE[self.type] - _OPTIONAL_KEYS):
            if not getattr(self, key):
                raise Invalid(f"the {self.type} provider {self.name} has no {key}; give it one")

    def _check_tokens(self, resource: str, names: tuple[str, ...]) -> None:
        count = self.resources[resource] // MILLI
        if len(set(names)) != len(names) or len(names) != count:
            raise Invalid(
                f"{self.name} has {count} of {quoted(resource)} and {len(set(names))} different "
                "names for them in tokens; name each once"
            )
        for name in names:
            if not name or "," in name or not name.isprintable():
                raise Invalid(f"{quoted(name)} cannot name a token; use plain text with no comma")
