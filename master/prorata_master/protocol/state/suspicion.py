"""Which agents are at fault for what fails on them. It is a circuit breaker for each streak.

A streak is the failures in a row on one agent: of launches, of one owner's commands, or of
everyone's. A long one pauses that work there. After the pause comes a trial, of one task at a
time, and a longer pause if that task fails. Anything that does well ends the streak.

A launch that the agent says it failed needs no further proof. A command may be at fault itself, so
its streak is only a suspicion, and what like commands do on other agents decides:

- If those that started after the first failure do well, the streak is proven.
- If only those that started along with the failures do, it stays a suspicion.
- If none do, it lapses, and pauses nothing any more.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from prorata_master.allocator.model import Scope, Workload

K = TypeVar("K")
V = TypeVar("V")

LAUNCHES = Scope("/launches")

FIRST_PAUSE_SECONDS = 15.0
_GROWTH = 4
_LONGEST_PAUSE_SECONDS = 600.0
# Each trial costs an owner a job, so the trials of an owner's proven streak become rarer still.
_LONGEST_PROVEN_PAUSE_SECONDS = 3_600.0
_LAPSE_SECONDS = 300.0
# Work that has not yet failed on the agent has this long to take a trial first.
_HEAD_START_SECONDS = 2.0
_UNPROVEN_MEMORY_SECONDS = 600.0
_PROVEN_MEMORY_SECONDS = 86_400.0

# A command does well once it has lasted this long, and twice as long as those that failed.
_PASS_SECONDS = 60.0
_SLOWEST_FAILURE_SECONDS = 900.0
_WATCH_SECONDS = 2 * _SLOWEST_FAILURE_SECONDS + _PASS_SECONDS

_STREAK = 3
_LONGEST_STREAK = 48
# A streak is proven if the failure rate elsewhere would make it less likely than this.
_CHANCE = 1e-3
_FAILURES_TO_ACCUSE = 2
_ACCUSERS_WITH_PROOF = 2
_ACCUSERS_WITHOUT_PROOF = 3

_WORKLOADS_KEPT = 1_000
_AGENTS_KEPT = 8
_RUNS_KEPT = 32


class Run(NamedTuple):
    """A task, as evidence."""

    agent_id: str
    workload: Workload
    """Its owner is empty if the framework does not say. A failure then counts only in a trial."""
    work: str
    """The work is the same in each attempt, so that one doomed job does not make a streak."""
    attempt: str
    """The attempt is the same for the tasks of a gang."""
    by_operator: bool = False


@dataclass(slots=True)
class Streak:
    began: float
    """This is when the first task that failed was launched."""
    first_failure: float = 0.0
    last_failure: float = 0.0
    cause: str = ""
    reason: str = ""
    """A streak that is more than one owner's suspicion has a reason."""
    proven: bool = False
    pass_seconds: float = _PASS_SECONDS
    works: dict[str, set[str]] = field(default_factory=dict)
    """What has failed is kept by owner."""
    workloads: frozenset[Workload] = frozenset()
    by_operator: bool = False
    had_backlog: bool = False
    needed: int = _STREAK

    pause_seconds: float = 0.0
    lapses_at: float = 0.0
    trial_at: float = 0.0
    paused: bool = False
    lapsed: bool = False
    passed_over: frozenset[Workload] = frozenset()
    probe: str = ""
    """The trial waits for the outcome of this attempt."""

    @property
    def length(self) -> int:
        return sum(map(len, self.works.values()))

    @property
    def restricts(self) -> bool:
        return bool(self.pause_seconds) and not self.lapsed

    @property
    def on_trial(self) -> bool:
        """Whether the agent may be given one task now."""
        return self.restricts and not self.paused and not self.probe


@dataclass(slots=True)
class _Watched:
    run: Run
    launched_at: float
    forced: bool
    """A task that was launched during a pause could run nowhere else."""
    started: bool = False
    ended_at: float | None = None
    succeeded: bool = False
    failed: bool = False

    def did_well(self, streak: Streak, now: float) -> bool:
        lasted = (now if self.ended_at is None else self.ended_at) - self.launched_at
        outlasted = self.started and not self.failed and lasted >= streak.pass_seconds
        return self.succeeded or outlasted


class _Elsewhere(NamedTuple):
    """What commands like those of a streak have done on other agents."""

    failures: int
    passes: int
    later_passes: int
    """These started after the first failure, so they cannot just be the good part of a sweep."""

    @property
    def supports(self) -> bool:
        return self.passes > 3 * self.failures

    @property
    def proves(self) -> bool:
        return self.later_passes > 3 * self.failures

    @property
    def failure_rate(self) -> float:
        """Until more is known, one command in four is taken to fail by itself."""
        return (self.failures + 1) / (self.failures + self.later_passes + 4)


class Suspicions:
    """While there are `streaks`, call `review` about once a second."""

    def __init__(self) -> None:
        self.streaks: dict[str, dict[Scope, Streak]] = {}
        self._watched = OrderedDict[str, _Watched]()  # The keys are launch ids, oldest first.
        self._watched_on: dict[str, dict[str, _Watched]] = {}
        self._recent: dict[Workload, dict[str, deque[_Watched]]] = {}
        # False alarms raise the length that an owner's streak needs, until a time.
        self._needed: dict[Scope, tuple[int, float]] = {}
        self._members: dict[str, int] = {}
        # One task of these attempts has ended. The rest of a gang fail because of that one.
        self._fallen: set[str] = set()
        self._changed: set[str] = set()

    def restrictions(self, agent_id: str) -> dict[Scope, Streak]:
        return {s: each for s, each in self.streaks.get(agent_id, {}).items() if each.restricts}

    def restricting(self, agent_id: str, workload: Workload) -> list[Streak]:
        streaks = self.restrictions(agent_id)
        return [streaks[scope] for scope in workload.scopes if scope in streaks] if streaks else []

    def take_changed(self) -> list[str]:
        """The agents whose restrictions have changed."""
        if not self._changed:
            return []
        changed, self._changed = sorted(self._changed), set()
        return changed

    def restore(self, agent_id: str, streaks: Mapping[Scope, Streak]) -> None:
        self.streaks[agent_id] = dict(streaks)
        self._changed.add(agent_id)

    def pardon(self, agent_id: str) -> None:
        for scope in list(self.streaks.get(agent_id, ())):
            self._drop(agent_id, scope)

    # What becomes of tasks

    def is_evidence(self, owner: str, agent_id: str) -> bool:
        """Whether a task is worth being `launched` here. One of no owner can only be a trial."""
        return bool(owner) or agent_id in self.streaks

    def launched(self, launch_id: str, run: Run, now: float) -> None:
        self._unwatch_old(now)
        forced = run.agent_id in self.streaks and self._begin_trials(run)
        watched = self._watched[launch_id] = _Watched(run, now, forced)
        self._watched_on.setdefault(run.agent_id, {})[launch_id] = watched
        self._members[run.attempt] = self._members.get(run.attempt, 0) + 1
        by_agent = _used(self._recent, run.workload, dict, _WORKLOADS_KEPT)
        _used(by_agent, run.agent_id, _new_runs, _AGENTS_KEPT).append(watched)

    def started(self, launch_id: str, agent_id: str) -> None:
        if watched := self._watched.get(launch_id):
            watched.started = True
        self._drop(agent_id, LAUNCHES)

    def not_launched(self, launch_id: str, agent_id: str, why: str, now: float) -> None:
        """The agent could not start it, for a reason of its own."""
        streak = self.streaks.setdefault(agent_id, {}).setdefault(LAUNCHES, Streak(now))
        streak.last_failure, streak.cause = now, why
        watched = self._watched.get(launch_id)
        if not streak.proven:
            streak.works.setdefault("", set()).add(watched.run.work if watched else launch_id)
            if streak.length >= _STREAK:
                streak.reason, streak.proven = "every launch fails", True
                self._pause(agent_id, LAUNCHES, now)
        elif watched and streak.probe == watched.run.attempt:
            self._pause(agent_id, LAUNCHES, now)
        self.ended(launch_id, now)

    def succeeded(self, launch_id: str, now: float) -> None:
        if watched := self._watched.get(launch_id):
            watched.succeeded = True
        self.ended(launch_id, now)

    def failed(self, launch_id: str, why: str, now: float, waiting: Iterable[str]) -> None:
        """Its command failed. `waiting` are the owners who have more work in line behind it."""
        watched = self._watched.get(launch_id)
        if (
            watched
            and watched.run.attempt not in self._fallen
            and now <= watched.launched_at + _SLOWEST_FAILURE_SECONDS
        ):
            watched.failed = True
            backlog = watched.run.workload.owner in waiting
            for scope in () if watched.forced else watched.run.workload.scopes:
                self._count_failure(scope, watched, why, now, backlog)
        self.ended(launch_id, now)

    def ended(self, launch_id: str, now: float) -> None:
        if watched := self._watched.get(launch_id):
            watched.ended_at = now
            self._acquit(watched, now)
            self._fallen.add(watched.run.attempt)
            self._unwatch(launch_id)

    def review(self, now: float) -> None:
        """Streaks are judged here and not as they grow, so that other agents' news is in too."""
        for agent_id, streaks in list(self.streaks.items()):
            for watched in self._watched_on.get(agent_id, {}).values():
                self._acquit(watched, now)
            # An owner's streak comes first, since everyone's may rest on it.
            for scope in sorted(streaks, key=lambda scope: not scope.owner):
                if _is_stale(scope, streaks[scope], now):
                    self._drop(agent_id, scope)
                else:
                    self._review(agent_id, scope, now)
        self._unwatch_old(now)

    def validate(self) -> None:
        runs = [watched.run for watched in self._watched.values()]
        assert self._members == dict(Counter(run.attempt for run in runs))
        assert sum(map(len, self._watched_on.values())) == len(runs)
        assert self._fallen <= self._members.keys()
        for streaks in self.streaks.values():
            assert streaks
            for streak in streaks.values():
                assert not streak.probe or (streak.probe in self._members and not streak.paused)

    # Evidence

    def _begin_trials(self, run: Run) -> bool:
        """Returns whether the task was launched during a pause, and so is no trial of commands."""
        streaks = self.restricting(run.agent_id, run.workload)
        forced = any(not each.on_trial and each.probe != run.attempt for each in streaks)
        launches = self.restrictions(run.agent_id).get(LAUNCHES)
        for streak in (launches,) if forced else (launches, *streaks):
            if streak and streak.on_trial:
                streak.probe = run.attempt
                self._changed.add(run.agent_id)
        return forced

    def _count_failure(
        self, scope: Scope, watched: _Watched, why: str, now: float, backlog: bool
    ) -> None:
        run, owner = watched.run, watched.run.workload.owner
        streak = self.streaks.get(run.agent_id, {}).get(scope)
        if not owner and not (streak and streak.probe == run.attempt):
            return
        if streak is None:
            streak = Streak(watched.launched_at, now, by_operator=run.by_operator)
            self.streaks.setdefault(run.agent_id, {})[scope] = streak
            needed, until = self._needed.pop(scope, (_STREAK, now))
            if now < until:
                streak.needed = needed
                self._needed[scope] = needed, now + _UNPROVEN_MEMORY_SECONDS
        streak.last_failure, streak.cause = now, why
        streak.pass_seconds = max(streak.pass_seconds, 2 * (now - watched.launched_at))
        streak.had_backlog |= backlog
        if len(works := streak.works.setdefault(owner, set())) < _LONGEST_STREAK:
            works.add(run.work)
            streak.workloads |= {run.workload}
        if streak.probe == run.attempt:
            # Without a backlog no queue is being eaten: somebody is mending a script.
            self._pause(run.agent_id, scope, now, grow=backlog or not scope.owner)
        elif scope.owner and not streak.pause_seconds and streak.length >= streak.needed:
            self._pause(run.agent_id, scope, now)

    def _acquit(self, watched: _Watched, now: float) -> None:
        """End the streaks that the task belies. One from before a streak began says nothing."""
        run = watched.run
        for scope in run.workload.scopes if run.agent_id in self.streaks else ():
            streak = self.streaks.get(run.agent_id, {}).get(scope)
            if streak and watched.launched_at >= streak.began and watched.did_well(streak, now):
                if scope.owner and streak.pause_seconds:
                    needed = min(2 * streak.needed, _LONGEST_STREAK)
                    self._needed[scope] = needed, now + _UNPROVEN_MEMORY_SECONDS
                self._drop(run.agent_id, scope)

    def _elsewhere(self, agent_id: str, streak: Streak, owner: str, now: float) -> _Elsewhere:
        runs = [
            watched
            for workload in streak.workloads
            if workload.owner == owner
            for other_id, recent in self._recent.get(workload, {}).items()
            if other_id != agent_id
            for watched in recent
            if watched.launched_at >= streak.began - _PASS_SECONDS
        ]
        passes = [each.launched_at for each in runs if each.did_well(streak, now)]
        later = sum(launched_at > streak.first_failure for launched_at in passes)
        return _Elsewhere(sum(each.failed for each in runs), len(passes), later)

    # Judgement

    def _review(self, agent_id: str, scope: Scope, now: float) -> None:
        streak = self.streaks[agent_id][scope]
        before = streak.proven, streak.lapsed, streak.paused, streak.passed_over
        if not (streak.proven or scope.owner):
            self._judge_everyones(agent_id, scope, now)
        elif not streak.proven and streak.pause_seconds:
            self._judge_owners(agent_id, scope, now)
        if now >= streak.trial_at:
            streak.paused = False
        if now >= streak.trial_at + _HEAD_START_SECONDS:
            streak.passed_over = frozenset()
        if before != (streak.proven, streak.lapsed, streak.paused, streak.passed_over):
            self._changed.add(agent_id)

    def _judge_owners(self, agent_id: str, scope: Scope, now: float) -> None:
        streak = self.streaks[agent_id][scope]
        others = self._elsewhere(agent_id, streak, scope.owner, now)
        if streak.had_backlog and others.proves and others.failure_rate**streak.length <= _CHANCE:
            streak.reason = f"{jobs_of(scope)} fail there and not elsewhere"
            streak.proven = True
        streak.lapsed = now >= streak.lapses_at and not others.supports
        if streak.lapsed:
            streak.probe = ""

    def _judge_everyones(self, agent_id: str, scope: Scope, now: float) -> None:
        """No team alone can take an agent from the others. An operator could drain it anyway."""
        streaks = self.streaks[agent_id]
        streak = streaks[scope]
        accusers = [o for o, works in streak.works.items() if len(works) >= _FAILURES_TO_ACCUSE]
        own = (streaks.get(scope._replace(owner=owner)) for owner in accusers)
        operators = next((each for each in own if each and each.by_operator and each.proven), None)
        if not operators and len(accusers) < _ACCUSERS_WITH_PROOF:
            return
        others = [self._elsewhere(agent_id, streak, owner, now) for owner in accusers]
        if operators:
            streak.reason, streak.proven = operators.reason, True
        elif sum(each.proves for each in others) >= _ACCUSERS_WITH_PROOF:
            streak.reason, streak.proven = f"{jobs_of(scope)} fail there and not elsewhere", True
        elif sum(each.failures <= each.passes for each in others) >= _ACCUSERS_WITHOUT_PROOF:
            streak.reason = f"{jobs_of(scope)} keep failing there"
        elif streak.reason:
            self._drop(agent_id, scope)
        if streak.reason and not streak.pause_seconds:
            self._pause(agent_id, scope, now)

    # Bookkeeping

    def _pause(self, agent_id: str, scope: Scope, now: float, grow: bool = True) -> None:
        streak = self.streaks[agent_id][scope]
        if not streak.pause_seconds:
            streak.pause_seconds, streak.lapses_at = FIRST_PAUSE_SECONDS, now + _LAPSE_SECONDS
        elif grow:
            rarely = streak.proven and scope.owner and scope != LAUNCHES
            longest = _LONGEST_PROVEN_PAUSE_SECONDS if rarely else _LONGEST_PAUSE_SECONDS
            streak.pause_seconds = min(_GROWTH * streak.pause_seconds, longest)
        streak.trial_at, streak.paused, streak.probe = now + streak.pause_seconds, True, ""
        streak.passed_over = streak.workloads
        self._changed.add(agent_id)

    def _drop(self, agent_id: str, scope: Scope) -> None:
        streaks = self.streaks.get(agent_id)
        if streaks and scope in streaks:
            if streaks.pop(scope).pause_seconds:
                self._changed.add(agent_id)
            if not streaks:
                del self.streaks[agent_id]

    def _unwatch_old(self, now: float) -> None:
        while self._watched:
            launch_id, watched = next(iter(self._watched.items()))
            if now < watched.launched_at + _WATCH_SECONDS:
                return
            self._unwatch(launch_id)

    def _unwatch(self, launch_id: str) -> None:
        run = self._watched.pop(launch_id).run
        del self._watched_on[run.agent_id][launch_id]
        if not self._watched_on[run.agent_id]:
            del self._watched_on[run.agent_id]
        for streak in self.streaks.get(run.agent_id, {}).values():
            if streak.probe == run.attempt:
                streak.probe = ""
                self._changed.add(run.agent_id)
        if others := self._members.pop(run.attempt) - 1:
            self._members[run.attempt] = others
        else:
            self._fallen.discard(run.attempt)


def jobs_of(scope: Scope) -> str:
    jobs = "accelerator jobs" if scope.accelerated else "jobs"
    return f"{jobs} of {scope.owner or 'several owners'}"


def _is_stale(scope: Scope, streak: Streak, now: float) -> bool:
    if streak.proven:
        return now >= streak.trial_at + _PROVEN_MEMORY_SECONDS
    if scope.owner and streak.pause_seconds and not streak.had_backlog:
        return now >= streak.trial_at
    quiet_since = max(streak.last_failure, streak.trial_at)
    return now >= quiet_since + streak.pass_seconds + _UNPROVEN_MEMORY_SECONDS


def _new_runs() -> deque[_Watched]:
    return deque(maxlen=_RUNS_KEPT)


def _used(cache: dict[K, V], key: K, make: Callable[[], V], most: int) -> V:
    """Look `key` up in a cache that forgets what was used longest ago."""
    value = cache[key] = cache.pop(key, None) or make()
    if len(cache) > most:
        del cache[next(iter(cache))]
    return value
