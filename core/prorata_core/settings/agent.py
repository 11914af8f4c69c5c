"""The `agent` section: what every agent offers, and how it runs tasks."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from prorata_core.resources import Quantities, Resources
from prorata_core.settings.fields import (
    LIST,
    Duration,
    FilePath,
    PositiveDuration,
    QuantitiesField,
    ResourcesField,
    Section,
    Size,
)
from prorata_core.units import MILLI

_VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
_VariableValue = Annotated[
    str,
    Field(pattern=r"^[^\x00]*$"),
    BeforeValidator(lambda typed: str(typed) if type(typed) is int else typed),
]
_Paths = Annotated[tuple[FilePath, ...], LIST]
# Threads count too, and each of Ray's workers has dozens.
_LEAST_PROCESSES, _PROCESSES_PER_CPU = 4096, 512


class AgentSettings(Section):
    resources: ResourcesField = Resources()
    """Each name given here replaces what the agent would detect for it. Revocable ones add."""
    withhold: tuple[str, ...] = ()
    """Names of resources that are not offered, even if the node has them."""
    leave_for_ray: QuantitiesField = Quantities()
    """Taken off what is detected on each node, so that plain Ray work can have it."""
    environment: dict[_VariableName, _VariableValue] = Field(default_factory=dict)
    kill_grace: Duration = 5.0
    executor_timeout: PositiveDuration = 60.0
    """For how long a custom executor may run without being subscribed."""

    default_disk: Annotated[Size, Field(gt=0)] | None = None
    """The disk of a task that asks for none. By default it is half of the agent's."""
    keep_sandboxes: Annotated[int, Field(ge=0, le=100_000)] = 10_000
    keep_sandboxes_for: Duration = 7 * 86_400.0

    isolation: Literal["auto", "watch"] = "auto"
    """`auto` uses cgroups where the host allows it. `watch` never does."""
    cgroup_parent: Annotated[str, Field(pattern=r"^/")] | None = None
    """Written as in /proc/self/cgroup. Without it, groups are made below the agent's own."""
    cpu_cap: bool = True
    """Whether a task is held to its CPUs even while others are idle."""
    max_processes: Annotated[int, Field(ge=8, le=4_000_000)] | None = None
    """Of each task, threads included."""

    readable_paths: _Paths = ()
    """Shown to isolated tasks, even where they lie in /tmp or in a hidden directory."""
    writable_paths: _Paths = ()
    hidden_paths: _Paths = ()
    isolate_operators: bool = False
    allow_unisolated: bool = False
    """Whether tasks that should be isolated run even where they cannot be."""

    registry_auth: dict[str, FilePath] = Field(default_factory=dict)
    """By principal, the file of logins with which its images are pulled."""
    pull_timeout: PositiveDuration = 3_600.0
    keep_images_for: Duration = 7 * 86_400.0
    ignored_docker_options: Annotated[tuple[str, ...], LIST] = ()
    """`privileged`, or keys of `parameters`. A task that has these runs without them."""

    def process_limit(self, millicpus: int) -> int:
        return self.max_processes or max(_LEAST_PROCESSES, _PROCESSES_PER_CPU * millicpus // MILLI)
