"""The keys of `prorata.yaml`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from prorata_core.access import Principal, check_principal_name
from prorata_core.demands import check_time_limits, parse_lease
from prorata_core.endpoint import DEFAULT_GRPC_PORT, DEFAULT_HTTP_PORT, MOST_MASTERS, is_loopback
from prorata_core.errors import Invalid
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_to_wire
from prorata_core.settings.agent import AgentSettings
from prorata_core.settings.fields import (
    LIST,
    NUMBER,
    Amounts,
    Duration,
    FilePath,
    Host,
    Name,
    Port,
    PositiveDuration,
    QuantitiesField,
    RolePath,
    Section,
    names_set_to_nothing,
)
from prorata_core.settings.logs import LogSettings
from prorata_core.settings.providers import ProviderSettings
from prorata_core.store_url import StoreUrl
from prorata_core.units import MILLI, parse_amount
from prorata_core.wire import master_pb2


def _fraction(typed: object) -> object:
    if isinstance(typed, str) and typed.endswith("%"):
        return parse_amount("the percentage", typed[:-1]) / (100 * MILLI)
    return typed


Fraction = Annotated[float, BeforeValidator(_fraction), Field(gt=0, le=1), NUMBER]


def _lease(typed: object) -> float:
    return parse_lease("never" if typed == math.inf else str(typed))


class BookingCaps(Section):
    at_once: Fraction = 1.0
    average: Fraction = 1.0
    window: PositiveDuration = 86_400.0


class RoleSettings(Section):
    weight: Annotated[float, Field(gt=0), NUMBER] = 1.0
    guarantee: QuantitiesField = Quantities()
    limit: Amounts = Field(default_factory=dict)
    burst: Literal["firm", "revocable"] | None = None
    min_run_time: Duration = 0.0
    usage_half_life: Duration = 0.0
    default_time_limit: PositiveDuration | None = None
    max_time_limit: PositiveDuration | None = None
    job_defaults: Amounts = Field(default_factory=dict)
    bookable: bool = False
    on_expiry: Literal["revocable", "kill"] = "revocable"
    booking_caps: BookingCaps = BookingCaps()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        check_time_limits(self.default_time_limit or 0, self.max_time_limit or 0)
        return self

    def to_wire(self, role: str) -> master_pb2.RoleConfig:
        config = master_pb2.RoleConfig
        return config(
            role=role,
            weight=self.weight,
            guarantee=quantities_to_wire(self.guarantee),
            limit=quantities_to_wire(self.limit),
            burst_revocable=None if self.burst is None else self.burst == "revocable",
            min_run_seconds=self.min_run_time,
            usage_half_life_seconds=self.usage_half_life or None,
            default_time_limit_seconds=self.default_time_limit,
            max_time_limit_seconds=self.max_time_limit,
            job_defaults=quantities_to_wire(self.job_defaults),
            bookable=self.bookable,
            on_expiry=config.KILL if self.on_expiry == "kill" else config.REVOCABLE,
            booking_caps=config.BookingCaps(
                at_once=self.booking_caps.at_once,
                average=self.booking_caps.average,
                window_seconds=self.booking_caps.window,
            ),
        )


class PrincipalSettings(Section):
    roles: Annotated[tuple[RolePath, ...], LIST] = ()
    operator: bool = False
    lead: bool = False
    user: Name | None = None
    token_file: FilePath | None = None
    """If no file is given, `up` makes a token."""

    def principal(self, name: str) -> Principal:
        return Principal(name, self.roles, self.operator, lead=self.lead, user=self.user or "")


class TlsSettings(Section):
    cert: FilePath
    key: FilePath
    ca: FilePath | None = None
    """What clients trust. Without it, `cert` itself."""


class AutoscalerSettings(Section):
    enabled: bool | None = None
    """By default it is on whenever Ray's autoscaler is running."""
    retire_after: PositiveDuration = 60.0
    return_after: PositiveDuration = 900.0
    """If Ray keeps a node for this long after its agent has retired, the agent comes back."""


def _zero_withholds(typed: Any, validate: ValidatorFunctionWrapHandler) -> AgentSettings:
    """Otherwise `gpus: 0` would read as not given, and every GPU would be offered."""
    agent: AgentSettings = validate(typed)
    zeros = names_set_to_nothing(typed.get("resources") or "") if isinstance(typed, dict) else []
    return agent.model_copy(update={"withhold": (*agent.withhold, *zeros)})


def _hosts(typed: object) -> object:
    """Without its brackets, `a, b` is one text to YAML."""
    return typed.replace(",", " ").split() if isinstance(typed, str) else typed


class Settings(Section):
    fairness: Literal["hdrf", "mesos"] = "hdrf"
    burst: Literal["firm", "revocable"] = "firm"
    """The default for roles that say nothing, and none of whose ancestors do."""
    roles: dict[RolePath, RoleSettings] = Field(default_factory=dict)
    min_allocatable_resources: Annotated[tuple[QuantitiesField, ...], LIST] = ()
    allocation_interval: PositiveDuration = 1.0
    offer_timeout: PositiveDuration = 30.0
    reclaim_grace: Duration = 30.0

    heartbeat_interval: PositiveDuration = 5.0
    agent_timeout: PositiveDuration = 30.0
    """For how long an agent may be disconnected, or late after a restart of the master."""
    rerun_after: Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_lease)] | None = None
    """The lease of work that names none. Without it, only borrowed work has one."""

    store: Annotated[StoreUrl | None, PlainValidator(StoreUrl.parse)] = Field(
        default=None, exclude=True
    )
    """Without it, the stores are SQLite files in the home."""
    masters: Annotated[tuple[Host, ...], BeforeValidator(_hosts)] = ()
    """Each runs a master, of which one leads. Without them, Ray's head runs the only one."""
    leader_lease: Annotated[Duration, Field(ge=1, le=600)] = 3.0
    """For how long the leader may be silent before a standby takes over."""

    bind: Host = "127.0.0.1"
    advertise: Host | None = None
    """The name by which agents and clients reach the master, if not `bind` or the node's own."""
    http_port: Port = DEFAULT_HTTP_PORT
    grpc_port: Port = DEFAULT_GRPC_PORT
    auth: Literal["token", "none"] = "token"
    allow_open_network: bool = False
    principals: dict[Name, PrincipalSettings] = Field(default_factory=dict)
    tls: TlsSettings | None = None

    agent: Annotated[AgentSettings, WrapValidator(_zero_withholds)] = AgentSettings()
    logs: LogSettings = LogSettings()
    providers: tuple[ProviderSettings, ...] = ()
    autoscaler: AutoscalerSettings = AutoscalerSettings()

    def bound_to(self, host: str) -> Self:
        moved = self.model_copy(update={"bind": host})
        moved._check_exposure()
        return moved

    def _check_exposure(self) -> None:
        if self.auth == "none" and not is_loopback(self.bind) and not self.allow_open_network:
            raise Invalid(
                f"auth: none would let anyone who reaches {self.bind} run commands; "
                "use auth: token, bind to 127.0.0.1, or set allow_open_network: true"
            )

    def _check_masters(self) -> None:
        if len(self.masters) > MOST_MASTERS:
            raise Invalid(f"masters: name at most {MOST_MASTERS}; two or three are enough")
        for host in self.masters:
            if self.masters.count(host) > 1:
                raise Invalid(f"masters: {host} is there twice; name each once")
        if self.masters and self.advertise:
            raise Invalid("each of the masters is reached by its own name; remove advertise")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        self._check_exposure()
        self._check_masters()
        if self.http_port == self.grpc_port != 0:
            raise Invalid(f"http_port and grpc_port are both {self.http_port}; change one")
        for name in self.principals:
            check_principal_name(name)
        names = [provider.name for provider in self.providers]
        for name in names:
            if names.count(name) > 1:
                raise Invalid(f"two providers are named {name}; rename one")
        return self
