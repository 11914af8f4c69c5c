"""The types that settings are made of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from prorata_core.errors import Invalid
from prorata_core.resources import Quantities, Resources, parse_resources
from prorata_core.resources.quantities import parse_amounts
from prorata_core.roles import check_role
from prorata_core.units import parse_amount, parse_duration


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, typed: Any) -> Any:
        """`roles:` with nothing under it is the same as leaving it out."""
        if isinstance(typed, dict):
            return {k: v for k, v in typed.items() if v is not None or k not in cls.model_fields}
        return {} if typed is None else typed


def _amounts(typed: object) -> dict[str, int]:
    if isinstance(typed, Mapping):
        if unspaced := [str(key) for key, value in typed.items() if value is None]:
            raise Invalid(f"{unspaced[0]!r} has no amount; write {{cpus: 4}}, with the space")
        return parse_amounts({str(name): value for name, value in typed.items()})
    if isinstance(typed, str):
        return parse_amounts(typed)
    raise Invalid("expected amounts by name, such as {cpus: 4, mem: 8GiB}")


def _quantities(typed: object) -> Quantities:
    return typed if isinstance(typed, Quantities) else Quantities(_amounts(typed))


def _resources(typed: object) -> Resources:
    if isinstance(typed, Mapping):
        typed = ";".join(f"{name}:{value}".replace("'", "") for name, value in typed.items())
    return typed if isinstance(typed, Resources) else parse_resources(str(typed))


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    return directory / path.expanduser()


Duration = Annotated[float, BeforeValidator(parse_duration)]
"""Seconds."""
PositiveDuration = Annotated[Duration, Field(gt=0)]
Size = Annotated[int, BeforeValidator(lambda typed: parse_amount("disk", typed))]
"""Thousandths of a MiB."""
Amounts = Annotated[Mapping[str, int], PlainValidator(_amounts)]
QuantitiesField = Annotated[Quantities, PlainValidator(_quantities)]
ResourcesField = Annotated[Resources, PlainValidator(_resources)]
RolePath = Annotated[str, AfterValidator(check_role)]
FilePath = Annotated[Path, AfterValidator(_beside_the_file)]
"""Absolute. A relative one starts from the settings file."""
Port = Annotated[int, Field(ge=0, le=65_535)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")]
