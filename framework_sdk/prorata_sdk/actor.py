"""Running a framework as a Ray actor. Ray is imported only when one of these is called."""

from __future__ import annotations

import asyncio
import copy
import inspect
import math
import pickle
import secrets
import warnings
from dataclasses import replace
from typing import Any

from prorata_core.endpoint import Endpoint, is_loopback, split_address
from prorata_core.errors import Conflict, Invalid, NotFound, Unavailable, quoted
from prorata_core.home import Home
from prorata_core.ray_glue import NAMESPACE
from prorata_sdk.callables import pickled
from prorata_sdk.driver import Driver
from prorata_sdk.framework import Framework

# Keeps users' names apart from those of prorata's own actors.
_NAME_PREFIX = "framework/"
_ON_HEAD_NODE = {"node:__internal_head__": 0.001}
_PATIENCE_SECONDS = 30.0


def run_as_actor(
    framework: Framework,
    endpoint: Endpoint | None = None,
    *,
    name: str | None = None,
    detached: bool = False,
    restartable: bool = False,
) -> FrameworkActor:
    """Start a copy of `framework` in an actor, and return without waiting for it.

    Unless Ray is initialised, this joins the Ray cluster of `prorata up`. A `detached` actor
    outlives this process, and needs a `name`. If a `restartable` one dies, a fresh copy of
    `framework` starts in its place and takes over its tasks.
    """
    if detached and not name:
        raise Invalid("a detached actor could never be found again without a name; give it one")
    endpoint = endpoint or Endpoint.find()
    identity = framework._identity
    if restartable and not (identity.key or identity.id):
        framework = copy.copy(framework)
        framework._identity = replace(identity, key=f"actor-{name or secrets.token_hex(16)}")
    payload = pickled(framework)
    actor_class = _ray().remote(_Host)
    options = actor_class.options(
        name=_NAME_PREFIX + name if name else None,
        namespace=NAMESPACE,
        lifetime="detached" if detached else None,
        num_cpus=0,
        max_restarts=-1 if restartable else 0,
        max_task_retries=-1 if restartable else 0,
        resources=_ON_HEAD_NODE if is_loopback(split_address(endpoint.addresses[0])[0]) else None,
    )
    try:
        return FrameworkActor(options.remote(payload, endpoint))
    except ValueError:
        raise Conflict(
            f"an actor named {quoted(name or '')} is running; "
            "reach it with FrameworkActor.named(), or choose another name"
        ) from None


class FrameworkActor:
    """Its methods block, and raise what the framework raised."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        """Ray's `ActorHandle`."""

    @staticmethod
    def named(name: str) -> FrameworkActor:
        try:
            return FrameworkActor(_ray().get_actor(_NAME_PREFIX + name, NAMESPACE))
        except ValueError:
            raise NotFound(f"no framework actor is named {quoted(name)}") from None

    def call(self, method: str, /, *args: object, **kwargs: object) -> Any:
        """Call a method of the framework, plain or async, in its event loop."""
        return _result(self.handle.call.remote(method, args, kwargs))

    def ready(self) -> str:
        """Wait until it has subscribed, and return the framework's id."""
        framework_id: str = _result(self.handle.ready.remote())
        return framework_id

    def wait(self, timeout_seconds: float | None = None) -> None:
        """Wait until the framework ends its own run. The actor stays, to answer `call`."""
        _result(self.handle.wait.remote(), timeout_seconds)

    def stop(self) -> None:
        """End the actor, and leave the tasks to be taken over."""
        self._end(teardown=False)

    def teardown(self) -> None:
        """End the actor, the framework and its tasks."""
        self._end(teardown=True)

    def _end(self, *, teardown: bool) -> None:
        try:
            _result(self.handle.end.remote(teardown), _PATIENCE_SECONDS)
        finally:
            _ray().kill(self.handle)


class _Host:
    """The actor. After a restart Ray runs only `__init__`, so that starts the driver."""

    def __init__(self, payload: bytes, endpoint: Endpoint) -> None:
        # Ray calls it deprecated, in every user's terminal, and has nothing in its place.
        with warnings.catch_warnings(action="ignore"):
            restarted = _ray().get_runtime_context().was_current_actor_reconstructed
        self._framework: Framework = pickle.loads(payload)
        patience_seconds = math.inf if restarted else _PATIENCE_SECONDS
        self._driver = Driver(self._framework, endpoint, patience_seconds=patience_seconds)
        self._running = asyncio.ensure_future(self._driver.run())

    async def call(self, method: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        result = getattr(self._framework, method)(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    async def ready(self) -> str | None:
        while not (self._driver.connected or self._running.done()):
            await asyncio.wait([self._running], timeout=0.02)
        if self._running.done():
            self._running.result()
        return self._driver.id

    async def wait(self) -> None:
        await asyncio.shield(self._running)

    async def end(self, teardown: bool) -> None:
        if teardown:
            self._driver.teardown()
        else:
            self._driver.stop()
        await asyncio.wait([self._running])


def _ray() -> Any:
    import ray

    if not ray.is_initialized():
        from prorata_core.ray_glue.driver import connect
        from prorata_core.ray_glue.record import ClusterRecord

        home = Home.find()
        record = ClusterRecord.load(home)
        if record is None:
            raise Unavailable(
                f"no cluster is up in {home.path}; start one with `prorata up`, "
                "or call ray.init() first"
            )
        connect(record)
    return ray


def _result(reference: object, timeout_seconds: float | None = None) -> Any:
    ray = _ray()
    try:
        return ray.get(reference, timeout=timeout_seconds)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayActorError as error:
        raise Unavailable("the framework's actor has died or been stopped") from error
