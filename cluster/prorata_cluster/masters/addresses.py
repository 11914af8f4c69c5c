"""Where the masters listen, and which machines their names stand for."""

import contextlib
import socket
from collections.abc import Mapping
from typing import Any

from prorata_core.endpoint import is_loopback
from prorata_core.errors import Invalid
from prorata_core.home import Home
from prorata_core.settings import Settings

_EVERY_ADDRESS = ("0.0.0.0", "::")


def with_bind(settings: Settings) -> Settings:
    """Check `masters`. To name other machines there is to ask for listening on the network."""
    if not settings.masters:
        return settings
    if not settings.store:
        raise Invalid("`masters` share their state in PostgreSQL; add store: postgresql://...")
    remote = [host for host in settings.masters if not is_loopback(host)]
    if remote and len(remote) < len(settings.masters):
        raise Invalid(f"masters: {remote[0]} cannot reach one on loopback; name each machine")
    if not remote or settings.bind in _EVERY_ADDRESS:
        return settings
    if "bind" in settings.model_fields_set:
        raise Invalid(f"the masters cannot all listen on {settings.bind}; leave `bind` out")
    return settings.bound_to("::" if any(":" in host for host in remote) else "0.0.0.0")


def settings_of(host: str, settings: Settings) -> Settings:
    """Masters on loopback share a machine, so each takes only its own address."""
    return settings.bound_to(host) if is_loopback(host) else settings


def started(home: Home) -> list[str]:
    """The hosts on which `up` has started masters."""
    return home.masters_file.read_text().split() if home.masters_file.exists() else []


def is_this_machine(host: str) -> bool:
    for family, address in _resolved(host):
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, 0))
            return True
    return False


def names_node(host: str, node: Mapping[str, Any]) -> bool:
    """`node` is as `ray.nodes()` gives it."""
    known = node["NodeManagerHostname"], node["NodeManagerAddress"]
    return host in known or any(address in known for _, address in _resolved(host))


def _resolved(host: str) -> list[tuple[socket.AddressFamily, str]]:
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [(family, str(address[0])) for family, *_, address in found]
    return []
