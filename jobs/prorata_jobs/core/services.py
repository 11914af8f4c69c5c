"""Jobs that serve: their ports, their restarts and their health checks."""

import re

from prorata_core.demands import check_duration
from prorata_core.errors import Invalid, quoted
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.jobs_pb2 import Spec

SERVICE, DASHBOARD, RAY_CLIENT = "service", "dashboard", "ray"
PORT_VARIABLES = {
    SERVICE: "PORT",
    DASHBOARD: "PRORATA_DASHBOARD_PORT",
    RAY_CLIENT: "PRORATA_RAY_CLIENT_PORT",
}

_HEALTH_CHECK = re.compile(r"tcp|http:/(?!/)[!-~]*|cmd:.*\S.*", re.DOTALL)
_SHORTEST_INTERVAL_SECONDS = 0.1


def port_names(spec: Spec) -> list[str]:
    """The ports that a replica is granted besides those that it asks for."""
    return [SERVICE] * spec.service + [DASHBOARD, RAY_CLIENT] * spec.dashboard


def check(spec: Spec) -> None:
    """Also fills in what the options imply."""
    if spec.restart == "never":
        spec.ClearField("restart")
    if spec.restart not in ("", "always"):
        raise Invalid(f"--restart is {quoted(str(spec.restart))}; use always or never")
    if spec.restart and (spec.retries or spec.max_parallel or spec.interactive):
        raise Invalid("--restart always has no end; drop it, or --retries and --max-parallel")
    if spec.dashboard and not spec.ray:
        raise Invalid("--dashboard is that of the job's own Ray; add --ray")
    if spec.HasField("health_check"):
        _check_health_check(spec)
    elif spec.HasField("health_interval_seconds") or spec.HasField("health_grace_seconds"):
        raise Invalid("the job has no health check to time; add --health-check")
    if spec.restart or spec.health_check:
        spec.service = True


def _check_health_check(spec: Spec) -> None:
    if not _HEALTH_CHECK.fullmatch(spec.health_check):
        raise Invalid(
            f"{quoted(spec.health_check)} is not a health check; write tcp, http:/PATH or cmd:LINE"
        )
    check_duration(spec.health_interval_seconds, "the health interval")
    if spec.health_interval_seconds < _SHORTEST_INTERVAL_SECONDS:
        raise Invalid(
            f"the health interval is too short; use {_SHORTEST_INTERVAL_SECONDS}s or more"
        )
    if spec.health_grace_seconds:
        check_duration(spec.health_grace_seconds, "the health grace")


def health_check(spec: Spec, port: int) -> pb.HealthCheck:
    kind, _, argument = spec.health_check.partition(":")
    made = pb.HealthCheck(
        delay_seconds=0,
        interval_seconds=spec.health_interval_seconds,
        grace_period_seconds=spec.health_grace_seconds,
    )
    if kind == "tcp":
        made.type, made.tcp.port = made.TCP, port
    elif kind == "http":
        made.type, made.http.port, made.http.path = made.HTTP, port, argument
    else:
        made.type, made.command.value = made.COMMAND, argument
    return made
