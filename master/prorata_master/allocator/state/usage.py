"""The memory of fairness: what each waiting node of the fair order has used, beside its siblings.

While siblings wait, each adds up its weighted share over time. One that has used more than the
others is in debt, and is ranked as if it held more, by enough to repay the debt in the time of one
long task. So short tasks are shared as they are held, and large or long ones by time. A node that
does not wait has no account, and so earns nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import pairwise

from prorata_master.allocator.state.entities import Client
from prorata_master.allocator.state.fair_order import FairOrder, Share, fork

# A node that stops waiting for less than this, as between two submissions, keeps its account.
_GAP_SECONDS = 60.0
# The next four are in units of the longest recent run.
_MEMORY = 20  # A long run is forgotten over this time.
_SENIORITY = 4  # A node of large tasks may use this much more than one that came later.
_WIDEST_GAP = 6  # Nodes that want different things drift apart, and are kept this close.
_OWED = 2  # A node that has gone this far short of its due is owed room until it has caught up.
_SENIORITY_TASKS = 10  # A node of large tasks may not lead by more than this many of its own tasks.
_UPDATES_PER_RUN = 100
_TIE = 1e-9
_ROUNDING_SECONDS = 1e-6


@dataclass(eq=False, slots=True)
class _Account:
    node: Share[Client]
    opened: float
    used: float
    """The node's share over its weight, times seconds."""
    as_of: float
    rate: float = 0.0
    longest_run_seconds: float = 0.0
    shortfall: float = 0.0
    """Since it was opened, it has used this much less than its due, as seconds of the cluster."""
    counted: float | None = None
    """`shortfall` covers `used` up to this."""
    waiting: set[Client] = field(default_factory=set)

    def bring_to(self, now: float) -> float:
        self.used += self.rate * (now - self.as_of)
        self.as_of = now
        return self.used


class Usage:
    def __init__(self, order: FairOrder[Client], remembers: bool) -> None:
        self._order = order
        self._remembers = remembers
        self.touched: dict[Client, None] = {}  # What these hold or want may have changed.
        self.longest_run_seconds = 0.0
        self.short: set[Share[Client]] = set()  # These have used less than their due.
        self.owed: set[Share[Client]] = set()  # These have been far short, and still are short.
        self._siblings: dict[Share[Client], dict[Share[Client], _Account]] = {}  # By parent.
        self._closing: dict[_Account, float] = {}
        self._joined: dict[Share[Client], float] = {}  # By parent, what new accounts start with.
        self._ended: dict[Client, float] = {}  # The values are the earliest starts.
        self._left: list[tuple[_Account, Client]] = []
        self.now = self._due = -math.inf
        self._may_narrow = False

    def task_ended(self, client: Client, started: float) -> None:
        """The next cycle says when it ended."""
        self._ended[client] = min(self._ended.get(client, started), started)

    def longest_run_of(self, client: Client) -> float:
        """The longest that a client's tasks have run, or its role's, since it began to wait."""
        node = client.share
        while parent := node.parent:
            if parent in self._siblings and (account := self._siblings[parent].get(node)):
                return account.longest_run_seconds
            node = parent
        return 0.0

    def longest_run_ever_of(self, client: Client) -> float:
        """The longest that a client's tasks have run, until runs that long are forgotten."""
        return min(client.longest_run_seconds, self.longest_run_seconds)

    def waiting_since(self, node: Share[Client]) -> float:
        """Under `mesos`, which remembers nothing, it has always waited."""
        account = self._account_of(node)
        return account.opened if account else -math.inf

    def is_owed(self, client: Client) -> bool:
        """Whether fair order has failed to give a client's branch its share over time."""
        return _lies_under(client, self.owed)

    def is_short(self, client: Client) -> bool:
        return _lies_under(client, self.short)

    def owes_time(self, debtor: Client, creditor: Client, seconds: float) -> bool:
        """Whether the debtor must let a task of this length go first, to repay what it has used.

        Where their branches part, the creditor must be short, and the debtor past its due by the
        whole cluster for that long.
        """
        debtors, creditors = fork(debtor.share, creditor.share)
        account = self._account_of(debtors) if creditors in self.short else None
        return account is not None and -account.shortfall >= seconds

    def advance(self, now: float) -> None:
        """Call it before a cycle. It moves nodes in the fair order by what they have used."""
        longest = self.longest_run_seconds
        if longest:
            longest *= math.exp((self.now - now) / (_MEMORY * longest))
        self.now, self.longest_run_seconds = now, longest
        for client, started in self._ended.items():
            self._note_run(client, now - started)
        self._ended.clear()
        self._note_departures()
        while self._closing and next(iter(self._closing.values())) <= now:
            self._close(next(iter(self._closing)))
        self.observe()
        parents = [*self._joined]
        self._joined.clear()
        if not self.longest_run_seconds:
            return
        if now >= self._due:
            self._due = now + max(self.longest_run_seconds / _UPDATES_PER_RUN, 1)
            parents = [*self._siblings]
        for parent in parents:
            if len(self._siblings.get(parent, ())) > 1:
                self._rerank([*self._siblings[parent].values()])
        self._may_narrow &= not parents

    def observe(self) -> None:
        """Note what is held and wanted from now on. Call it after a cycle."""
        self._note_departures()
        for client in self.touched if self._remembers else ():
            waits, node = client.declares and bool(client.heads), client.share
            # Below the role whose limit stops it, a client waits for its share of that limit.
            top = client.parked_at.share if client.parked_at else None
            while (parent := node.parent) and (waits or self._siblings):
                waits = waits and node is not top
                account = self._siblings[parent].get(node) if parent in self._siblings else None
                if account or (waits and not node.is_sole):
                    self._note(account or self._open(parent, node), client, waits)
                node = parent
        self.touched.clear()

    def leave(self, client: Client) -> None:
        """The client is moving to another branch. Its old one is charged until the next cycle."""
        node = client.share
        while parent := node.parent:
            if parent in self._siblings and (account := self._siblings[parent].get(node)):
                self._left.append((account, client))
            node = parent

    def _account_of(self, node: Share[Client]) -> _Account | None:
        return self._siblings.get(node.parent or node, {}).get(node)

    def _note_departures(self) -> None:
        for account, client in self._left:
            self._note(account, client, waits=False)
        self._left.clear()

    def _note_run(self, client: Client, seconds: float) -> None:
        self.longest_run_seconds = max(self.longest_run_seconds, seconds)
        client.longest_run_seconds = max(client.longest_run_seconds, seconds)
        self._may_narrow = True
        node = client.share
        while parent := node.parent:
            if parent in self._siblings and (account := self._siblings[parent].get(node)):
                account.longest_run_seconds = max(account.longest_run_seconds, seconds)
            node = parent

    def _note(self, account: _Account, client: Client, waits: bool) -> None:
        account.bring_to(self.now)
        account.rate = self._order.plain_rank(account.node)
        if waits:
            account.waiting.add(client)
            self._closing.pop(account, None)
        elif client in account.waiting:
            account.waiting.remove(client)
            if not account.waiting:
                self._closing[account] = self.now + _GAP_SECONDS

    def _open(self, parent: Share[Client], node: Share[Client]) -> _Account:
        """A newcomer starts level with the last one served, and behind all who hold nothing."""
        accounts = self._siblings.setdefault(parent, {})
        if parent not in self._joined:
            ahead = [account for account in accounts.values() if not account.rate]
            ahead += [_last_served([*accounts.values()])] if accounts else []
            self._joined[parent] = max((each.bring_to(self.now) for each in ahead), default=0.0)
        account = accounts[node] = _Account(node, self.now, self._joined[parent], self.now)
        return account

    def _close(self, account: _Account) -> None:
        del self._closing[account]
        node, parent = account.node, account.node.parent
        assert parent is not None
        accounts = self._siblings[parent]
        del accounts[node]
        for cleared in (node, *(accounts if len(accounts) == 1 else ())):
            self._order.set_bias(cleared, 0.0)
            self.short.discard(cleared)
            self.owed.discard(cleared)
        if len(accounts) == 1:  # What it uses while it waits alone is nobody's loss.
            next(iter(accounts.values())).counted = None
        if not accounts:
            del self._siblings[parent]

    def _rerank(self, accounts: list[_Account]) -> None:
        """`accounts` come oldest first, and that order breaks ties."""
        # A run that is all but forgotten is so near zero that dividing by it would overflow.
        run = max(self.longest_run_seconds, _ROUNDING_SECONDS)
        by_use = sorted(accounts, key=lambda account: account.bring_to(self.now))
        self._count_shortfalls(accounts)
        # The debt of a task that is still running is kept whole, until it is known how long it is.
        forgiven = 0.0
        for ahead, behind in pairwise(by_use) if self._may_narrow else ():
            gap = behind.used - forgiven - ahead.used
            forgiven += max(gap - _WIDEST_GAP * run / behind.node.weight, 0)
            behind.used -= forgiven
        first, biases = by_use[0], {}
        ties: dict[float, float] = {}
        # A large task must stay first for as long as it takes to get room. Newcomers, who have no
        # debt, would keep passing it.
        large = max(1 / len(accounts), min(account.node.step for account in accounts))
        for account in accounts:
            allowed = _head_start(account, first, run) if account.node.step > large else 0
            debt = max(account.used - first.used - allowed / account.node.weight, 0)
            biases[account] = debt / run + ties.setdefault(account.opened, len(ties) * _TIE)
        # Siblings with no account have no bias, which puts them level with the last one served.
        level = biases[_last_served(accounts)]
        for account, bias in biases.items():
            self._order.set_bias(account.node, bias - level)
            account.counted = account.used

    def _count_shortfalls(self, accounts: list[_Account]) -> None:
        gains = {each: 0 if each.counted is None else each.used - each.counted for each in accounts}
        weights = sum(account.node.weight for account in accounts)
        even = sum(gain * account.node.weight for account, gain in gains.items()) / weights
        for account, gain in gains.items():
            account.shortfall += (even - gain) * account.node.weight
            if account.shortfall > _OWED * self.longest_run_seconds:
                self.owed.add(account.node)
            elif account.shortfall <= 0:
                self.owed.discard(account.node)
            if account.shortfall > _ROUNDING_SECONDS:
                self.short.add(account.node)
            else:
                self.short.discard(account.node)


def _lies_under(client: Client, nodes: set[Share[Client]]) -> bool:
    node = client.share
    while nodes and node.parent:
        if node in nodes:
            return True
        node = node.parent
    return False


def _last_served(accounts: list[_Account]) -> _Account:
    return max(accounts, key=lambda account: account.node.entry[1])


def _head_start(account: _Account, first: _Account, run: float) -> float:
    """How far a node of large tasks may lead one that came later, before it is in debt."""
    own_tasks = _SENIORITY_TASKS * account.longest_run_seconds * account.node.step
    return min(max(first.opened - account.opened, 0), _SENIORITY * run, own_tasks)
