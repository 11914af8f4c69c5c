"""The types that settings are made of."""

import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from prorata_core.errors import Invalid, quoted
from prorata_core.resources import Quantities, Resources, format_resources, parse_resources
from prorata_core.resources.quantities import parse_amounts, split_items
from prorata_core.roles import check_role
from prorata_core.units import format_amount, parse_amount, parse_duration

_HOST_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, typed: Any) -> Any:
        """`roles:` with nothing under it is the same as leaving it out."""
        if isinstance(typed, dict):
            return {k: v for k, v in typed.items() if v is not None or k not in cls.model_fields}
        return {} if typed is None else typed


def _check_values(amounts: Mapping[object, object]) -> None:
    """YAML reads `{cpus:4}` and the 5 of `{cpus: 0,5}` as keys with no value."""
    for key in (str(key) for key, value in amounts.items() if value is None):
        if key.isdecimal():
            raise Invalid(f"a comma splits the number before {key}; write it like 4096 or 0.5")
        raise Invalid(f"{quoted(key)} has no amount; write {{cpus: 4}}, with the space")


def _amounts(typed: object) -> dict[str, int]:
    if isinstance(typed, Mapping):
        _check_values(typed)
        return parse_amounts({str(name): value for name, value in typed.items()})
    if isinstance(typed, str):
        return parse_amounts(typed)
    raise Invalid("expected amounts by name, such as {cpus: 4, mem: 8GiB}")


def _quantities(typed: object) -> Quantities:
    return typed if isinstance(typed, Quantities) else Quantities(_amounts(typed))


def _resources(typed: object) -> Resources:
    return typed if isinstance(typed, Resources) else parse_resources(_as_text(typed))


def names_set_to_nothing(typed: object) -> list[str]:
    """The `gpus` of `cpus:2;gpus:0`, of which `Resources` keeps no trace."""
    kept = {kind.name for kind in _resources(typed)}
    labels = [] if isinstance(typed, Resources) else split_items(_as_text(typed))
    return [name for name, _ in labels if name not in kept and not set(name) & set("([{<@")]


def _as_text(resources: object) -> str:
    if not isinstance(resources, Mapping):
        return str(resources)
    _check_values(resources)
    return ";".join(f"{name}:{_in_notation(value)}" for name, value in resources.items())


def _in_notation(value: object) -> str:
    """YAML has already taken `[80-80, 443-443]` and `{a, b}` apart."""
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    if isinstance(value, Mapping) and not any(value.values()):
        return f"{{{','.join(map(str, value))}}}"
    return str(value)


def _not_boolean(typed: object) -> object:
    if isinstance(typed, bool):
        raise Invalid(f"should be a number, not {str(typed).lower()}")
    return typed


def _one_or_several(typed: object) -> object:
    return typed if isinstance(typed, list | tuple) else [typed]


def _host(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if _HOST_NAME.fullmatch(host):
            return host
    raise Invalid(f"{quoted(host)} is not a host; give a name or an IP address, with no port")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise Invalid(
            f"{quoted(name)} is not a name; "
            "use up to 64 letters, digits and . _ @ -, starting with a letter or digit"
        )
    return name


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    try:
        return directory / path.expanduser()
    except RuntimeError:
        raise Invalid(f"there is no user {quoted(path.parts[0])}; write the path out") from None


def _amounts_text(milli: Any) -> dict[str, str]:
    return {name: format_amount(amount) for name, amount in milli.items()}


def _resources_text(resources: Any) -> str:
    return format_resources(resources)


_AS_AMOUNTS = PlainSerializer(_amounts_text)
NUMBER = BeforeValidator(_not_boolean)
LIST = BeforeValidator(_one_or_several)
"""One item stands for a list of one."""

Duration = Annotated[float, BeforeValidator(parse_duration)]
"""Seconds."""
PositiveDuration = Annotated[Duration, Field(gt=0)]
Size = Annotated[
    int, BeforeValidator(lambda typed: parse_amount("disk", typed)), PlainSerializer(format_amount)
]
"""Thousandths of a MiB."""
Amounts = Annotated[Mapping[str, int], PlainValidator(_amounts), _AS_AMOUNTS]
QuantitiesField = Annotated[Quantities, PlainValidator(_quantities), _AS_AMOUNTS]
ResourcesField = Annotated[Resources, PlainValidator(_resources), PlainSerializer(_resources_text)]
RolePath = Annotated[str, AfterValidator(check_role)]
FilePath = Annotated[Path, AfterValidator(_beside_the_file)]
"""Absolute. A relative one starts from the settings file."""
Port = Annotated[int, Field(ge=0, le=65_535), NUMBER]
Host = Annotated[str, AfterValidator(_host)]
Name = Annotated[str, AfterValidator(check_name)]
