"""Which version of prorata each node of the joined Ray has installed."""

import contextlib
from collections.abc import Callable, Iterable

import ray
from ray.exceptions import RayError

from prorata_core import __version__

UNKNOWN = "unknown"

_ASKING_SECONDS = 60.0


def other_versions(node_ids: Iterable[str]) -> dict[str, str]:
    """By node id, those that are not this process's."""
    ask = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_question())
    asked = {n: ask.options(label_selector={"ray.io/node-id": n}).remote() for n in node_ids}
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=_ASKING_SECONDS)
    versions = dict.fromkeys(asked, UNKNOWN)
    for node_id, answer in asked.items():
        with contextlib.suppress(RayError):
            versions[node_id] = ray.get(answer, timeout=0)
    return {node_id: version for node_id, version in versions.items() if version != __version__}


def _question() -> Callable[[], str]:
    """A nested function travels whole, so the node needs no module of this version to answer."""

    def installed_version() -> str:
        import prorata_core

        return prorata_core.__version__

    return installed_version
