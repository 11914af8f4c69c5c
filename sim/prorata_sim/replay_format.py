"""The scenario files that `prorata sim replay` reads. docs/simulation.md describes them."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, TypeAdapter

from prorata_core import limits
from prorata_core.resources import Quantities, Resources, parse_resources
from prorata_core.resources.identity import check_volume_id
from prorata_core.resources.quantities import parse_amounts
from prorata_core.roles import check_role
from prorata_sim.json_input import read_json


def _from_text(parse: Callable[[str], object]) -> PlainValidator:
    def validate(typed: object) -> object:
        if not isinstance(typed, str):
            raise ValueError("write resources as text, like 'cpus:4;mem:4096'")
        return parse(typed)

    return PlainValidator(validate)


RoleName = Annotated[str, AfterValidator(check_role)]
ResourceText = Annotated[Resources, _from_text(parse_resources)]
QuantityText = Annotated[Quantities, _from_text(Quantities.parse)]
Seconds = Annotated[float, Field(ge=0, le=limits.DURATION_SECONDS)]
Capability = Literal["MULTI_ROLE", "RESERVATION_REFINEMENT", "SHARED_RESOURCES", "GPU_RESOURCES"]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class AddAgent(_Part):
    op: Literal["add_agent"]
    id: str
    resources: ResourceText


class AddFramework(_Part):
    op: Literal["add_framework"]
    id: str
    roles: frozenset[RoleName]
    suppressed_roles: frozenset[RoleName] = frozenset()
    without_capabilities: frozenset[Capability] = frozenset()
    min_allocatable_resources: dict[RoleName, tuple[QuantityText, ...]] = {}


class Remove(_Part):
    op: Literal["remove_agent", "remove_framework"]
    id: str


class SetWeight(_Part):
    op: Literal["set_weight"]
    role: RoleName
    weight: float


class SetQuota(_Part):
    op: Literal["set_quota"]
    role: RoleName
    guarantees: QuantityText
    limits: Annotated[dict[str, int], _from_text(parse_amounts)]


class Allocate(_Part):
    op: Literal["allocate"]
    expect: Any = None
    expect_mesos_ties: Any = None


class Selecting(_Part):
    """A step for each offer or task that matches."""

    framework: str | None = None
    agent: str | None = None


class Decline(Selecting):
    op: Literal["decline"]
    refuse_seconds: Seconds


class Launch(Selecting):
    op: Literal["launch"]
    resources: ResourceText | None = None
    refuse_seconds: Seconds


class Finish(Selecting):
    op: Literal["finish"]


class Reserve(Selecting):
    op: Literal["reserve", "unreserve"]
    resources: ResourceText


class CreateVolume(Selecting):
    op: Literal["create_volume"]
    id: Annotated[str, AfterValidator(check_volume_id)]
    resources: ResourceText
    shared: bool


class Suppress(_Part):
    op: Literal["suppress", "revive"]
    framework: str
    roles: frozenset[RoleName] | None = None


class Advance(_Part):
    op: Literal["advance"]
    seconds: Seconds


Step = Annotated[
    AddAgent | AddFramework | Remove | SetWeight | SetQuota | Allocate | Decline | Launch | Finish
    | Reserve | CreateVolume | Suppress | Advance,
    Field(discriminator="op"),
]  # fmt: skip


class Options(_Part):
    min_allocatable_resources: tuple[QuantityText, ...] = ()


class Scenario(BaseModel):
    options: Options = Options()
    steps: list[Step]


def read_scenario(path: Path) -> Scenario:
    return read_json(path, TypeAdapter(Scenario), "a scenario")
