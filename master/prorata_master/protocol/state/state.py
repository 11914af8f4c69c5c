"""All that the master knows, and the ways in which its rules speak to the outside."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, Protocol

from prorata_core import audit, limits
from prorata_core.access import ADMIN, Keyring, Principal
from prorata_core.errors import NotFound, ProrataError, StorageError, Unauthenticated, quoted
from prorata_core.parts import Parts
from prorata_core.pieces import Pieces
from prorata_core.records import Record
from prorata_core.retention import Retention
from prorata_core.settings import Settings
from prorata_core.wire import agent_link_pb2, bookings_pb2, master_pb2, scheduler_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import Grant, Policy
from prorata_master.protocol.state.entities import (
    Account,
    Agent,
    EndedTask,
    Executor,
    Framework,
    Measurement,
    Offer,
    Operation,
    Pool,
    SignIn,
    Task,
)
from prorata_master.protocol.state.events import Close, Effects, Output, Reply, Revoke, Send
from prorata_master.protocol.state.ledger import Ledger, PastUse
from prorata_master.protocol.state.long_calls import LongCalls
from prorata_master.protocol.state.suspicion import Suspicions
from prorata_master.protocol.state.timers import Timers

_FIRST_RETRY_SECONDS = 10.0
_LONGEST_RETRY_SECONDS = 600.0
_RECOVERY_PAUSE_SECONDS = 1.5
# The agents are taken to be all back once none has come for this part of `agent_timeout`.
_LULL_PART = 0.25


class BookingHooks(Protocol):
    """What the other rules ask of `bookings.Bookings`, which is built on top of them."""

    def execute(
        self, principal: Principal, call: bookings_pb2.Call
    ) -> Pieces[bookings_pb2.Response]: ...
    def enqueue(self, principal: Principal, change: Pieces[None]) -> None: ...
    def agent_changed(self, agent_id: str) -> None: ...
    def needs(self, agent_id: str) -> bool: ...
    def check_use(self, principal: Principal, role: str) -> None: ...
    def check_reserve(self, role: str) -> None: ...
    def validate(self) -> None: ...
    def changing_roles(
        self, configs: Mapping[str, master_pb2.RoleConfig]
    ) -> AbstractContextManager[None]: ...


class State:
    bookings: BookingHooks

    def __init__(
        self, settings: Settings, info: pb.MasterInfo, store_id: str, now: float, keyring: Keyring
    ) -> None:
        self.settings = settings
        self.keyring = keyring
        self.info = info
        self.store_id = store_id
        self.started_at = now
        self.pause_until = now + _RECOVERY_PAUSE_SECONDS
        self.now = now
        """The wall clock, for bookings and timestamps."""
        self.steady = now
        """A clock that ignores steps of the wall clock. Timers and the allocator run on it."""
        self._seconds_lost = 0.0
        self.timers = Timers()
        self.long_calls = LongCalls()
        self.effects = Effects()
        self.store_failure: str | None = None
        self.store_warning: str | None = None
        self.unerased: dict[str, tuple[Agent, int]] = {}
        """The launches that have ended and that a failing store still has as running.

        Their agents must be able to tell the next master, so their acknowledgements wait here.
        """

        self.allocator = Allocator(
            Policy(
                fairness=settings.fairness,
                min_allocatable=settings.min_allocatable_resources,
                interval_seconds=settings.allocation_interval,
                reclaim_grace_seconds=settings.reclaim_grace,
                burst_revocable=settings.burst == "revocable",
            )
        )
        self.accounts: dict[str, Account] = {}
        self.accounts_by_digest: dict[str, Account] = {}
        self.sign_ins: dict[str, SignIn] = {}
        """By the digests of their secrets."""
        self.sign_in_history = Retention[str]()
        self.task_tokens_in_use: set[str] = set()
        """The launches that have called, and so may have streams to be ended with them."""
        self.roles: dict[str, master_pb2.RoleConfig] = {}
        self.roles_from_file: dict[str, master_pb2.RoleConfig] = {}
        self.quota_names: dict[str, set[str]] = {}
        """The resources that each role's guarantee or limit names, if there are any."""
        self.frameworks: dict[str, Framework] = {}
        self.framework_parts = Parts("frameworks", "tear down some; see `prorata frameworks`")
        self.subscription_parts = Parts("subscriptions to roles", "leave some roles")
        self.agents: dict[str, Agent] = {}
        self.agents_by_hostname: dict[str, dict[Agent, None]] = {}
        self.gone_agents: dict[Agent, None] = {}
        """In the order in which they went, or were read from the store."""
        self.recovering_agents: set[str] = set()
        """Agents in the store that have not come back since this master started."""
        self.last_recovered_at = -math.inf
        """When one of those last came back, on the steady clock."""
        self.usage_changed: dict[str, None] = {}
        """The pools on which something has started or ended in this step."""
        self.all_usage_changed = False
        self.suspicions = Suspicions()
        self.stored_quarantines: dict[str, Record] = {}
        self.pools: dict[str, Pool] = {}
        self.offers: dict[Grant, Offer] = {}
        self.bundles: dict[int, dict[str, Offer]] = {}
        self.operations: dict[bytes, Operation] = {}
        self.applied_requests = Retention[str]()
        """Each id begins with the name of its principal and a slash."""
        self.audited = audit.DailyEntries()

        self.framework_links: dict[int, Framework] = {}
        self.agent_links: dict[int, Agent] = {}
        self.watchers: dict[int, Principal] = {}
        self.events_held: dict[int, list[Output]] = {}
        """The events of each watcher that has yet to be sent the state which they follow."""
        self.watcher_parts = Parts("event streams", "close some")
        self.file_requests: dict[int, tuple[Agent, bool]] = {}
        self.measurements: dict[tuple[str, str], dict[int, Measurement]] = {}
        """By the agent and launch that they wait for, and then by their requests."""

        self.ledger = Ledger()
        self.past_use: dict[str, PastUse] = {}
        self.half_lives_changed = True
        self.completed_tasks = Retention[EndedTask]()
        self.completed_frameworks = Retention[Framework]()
        self.counters: Counter[str] = Counter()
        self.write_count = 0
        self._serials = count(1)

    @property
    def recovering(self) -> bool:
        return bool(self.recovering_agents)

    @property
    def offers_paused(self) -> bool:
        """Agents that are well are back in a moment, and then nothing has to be supposed."""
        return self.steady < self.pause_until and self.usage_unknown

    @property
    def usage_unknown(self) -> bool:
        """Whether some of what counts against quota may be on agents that are not yet back."""
        return self.recovering and bool(self.quota_names)

    @property
    def id_prefix(self) -> str:
        """The prefix of every id that a master of this store has made."""
        return self.info.id.partition("-")[0] + "-"

    def advance(self, now: float) -> None:
        self._seconds_lost += max(0.0, self.now - now)
        self.now, self.steady = now, now + self._seconds_lost

    def step_clock(self, seconds: float) -> None:
        """Move the wall clock, and leave the steady one where it is."""
        self.now += seconds
        self._seconds_lost -= seconds

    def to_wall_clock(self, steady: float) -> float:
        return steady - self._seconds_lost

    def after(self, seconds: float, key: Hashable, action: Callable[[], None]) -> None:
        self.timers.set(key, self.steady + seconds, action)

    def await_return(self, seconds: float, key: Hashable, give_up: Callable[[], None]) -> None:
        """As `after`, but nobody is given up while agents are still coming back after a restart.

        Whoever is missing may only be waiting in a line that is as long as the cluster is large.
        """

        def when_due() -> None:
            lull_at = self.last_recovered_at + _LULL_PART * self.settings.agent_timeout
            if lull_at > self.steady:
                self.timers.set(key, lull_at, when_due)
            else:
                give_up()

        self.after(seconds, key, when_due)

    def retry_later(self, subject: Task | Operation, action: Callable[[], None]) -> None:
        """Back off: each wait is twice the last, until `retry_seconds` is reset."""
        doubled = max(_FIRST_RETRY_SECONDS, 2 * subject.retry_seconds)
        subject.retry_seconds = min(doubled, _LONGEST_RETRY_SECONDS)
        self.after(subject.retry_seconds, subject, action)

    def new_id(self, letter: str) -> str:
        """Unique to this master, whose own id is never used again."""
        return f"{self.info.id}-{letter}{next(self._serials)}"

    def new_uuid(self) -> bytes:
        digest = bytearray(hashlib.blake2b(self.new_id("U").encode(), digest_size=16).digest())
        # Mesos's clients insist on a known version and variant.
        digest[6] = digest[6] & 0x0F | 0x40
        digest[8] = digest[8] & 0x3F | 0x80
        return bytes(digest)

    def principal(self, name: str) -> Principal | None:
        """Its rights now, or None if it has been removed or never was."""
        if account := self.accounts.get(name):
            return account.principal if account.active else None
        return ADMIN if name == ADMIN.name else None

    def generation_of(self, name: str) -> int:
        return self.accounts[name].generation if name in self.accounts else 0

    # Look-ups by a caller's word

    def framework(self, framework_id: str) -> Framework:
        if framework_id not in self.frameworks:
            raise NotFound(f"no framework {quoted(framework_id)}; see `prorata frameworks`")
        return self.frameworks[framework_id]

    def agent(self, agent_id: str) -> Agent:
        if agent_id not in self.agents:
            raise NotFound(f"no agent {quoted(agent_id)}; see `prorata agents`")
        return self.agents[agent_id]

    def holder(self, grant: Grant) -> Offer | Task | Executor | Operation | None:
        """The holder of a grant, or None if the grant has been released."""
        pool = self.pools.get(grant.pool_id)
        return self.offers.get(grant) or (pool.holders.get(grant) if pool else None)

    # Effects

    def require_store(self) -> None:
        """Refuse if the store is failing. Call it before a change on which an answer depends."""
        if self.store_failure:
            raise StorageError(self.store_failure)

    def store(self, kind: str, name: str, record: Record | None) -> None:
        self.effects.writes[kind, name] = record
        self.write_count += 1

    def fence(self) -> None:
        """Make this step's outputs wait for a commit, which a replaced master cannot make."""
        self.store("renewal", "", {"at": self.now})

    def audit(self, caller: Principal, action: str, detail: str) -> None:
        unique = f"{self.info.id}-{self.write_count:012}"
        key, record = audit.entry(self.now, unique, caller, action, detail)
        self.store(*key, record)
        self.audited.count(caller, self.now)

    def end_task_token(self, owner: str, launch_id: str) -> None:
        if launch_id in self.task_tokens_in_use:
            self.task_tokens_in_use.remove(launch_id)
            error = Unauthenticated("the token is that of a task which has ended")
            self.effects.outputs.append(Revoke(error, owner, launch_id))

    def remember_request(self, request_id: str) -> None:
        self.restore_request(request_id, {})
        self.store("request", request_id, {})
        for forgotten in self.applied_requests.trim(limits.APPLIED_REQUESTS):
            self.store("request", forgotten, None)

    def restore_request(self, request_id: str, _record: Record) -> None:
        self.applied_requests.put(request_id, 1, request_id.partition("/")[0])

    def tell(self, framework: Framework | None, event: scheduler_pb2.Event) -> None:
        if framework and framework.link is not None:
            self.effects.outputs.append(Send(framework.link, event))

    def order(self, agent: Agent, order: agent_link_pb2.Order, *, can_wait: bool = False) -> None:
        if agent.link is not None:
            self.effects.outputs.append(Send(agent.link, order, can_wait))

    def acknowledge(self, agent: Agent, launch_id: str, sequence: int) -> None:
        order = agent_link_pb2.Order()
        order.acknowledge.launch_id, order.acknowledge.sequence = launch_id, sequence
        self.order(agent, order, can_wait=True)

    def publish(self, name: str, make_body: Callable[[], Any], owner: str | None = None) -> None:
        """Send an event to the operator streams that may see it. With no owner, all may.

        `name` is its type and its field. The body is made only if there is a stream.
        """
        if self.watchers:
            fields = {} if (body := make_body()) is None else {name: body}
            event = master_pb2.Event(type=master_pb2.Event.Type.Value(name.upper()), **fields)
            for link, principal in self.watchers.items():
                if owner is None or principal.may_touch(owner):
                    self.events_held.get(link, self.effects.outputs).append(Send(link, event))

    def reply(self, request: int, outcome: master_pb2.Response | ProrataError) -> None:
        self.effects.outputs.append(Reply(request, outcome))

    def close(self, link: int, error: ProrataError | None = None) -> None:
        self.effects.outputs.append(Close(link, error))

    def log(self, line: str) -> None:
        self.effects.log.append(line)
