"""Which agents are at fault for what fails on them. It is a circuit breaker for each streak.

A streak is the failures in a row on one agent: of launches, of one owner's commands, or of
everyone's. A long one pauses that work there. After the pause comes a trial, of one task at a
time, and a longer pause if that task fails. Anything that does well ends the streak.

A launch that the agent says it failed needs no further proof. A command may be at fault itself, so
its streak pauses only its owner's work, and only work that could run elsewhere. The streak is
proven once the same owner's commands have done well on other agents.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# Scopes that are no owner's name.
LAUNCHES = "/launches"
EVERYONE = "/everyone"

QUICK_SECONDS = 60.0
"""A command that lasts this long has shown that its agent works, however it ends."""
FIRST_PAUSE_SECONDS = 15.0
_GROWTH = 4
_LONGEST_UNPROVEN_PAUSE_SECONDS = 240.0
_LONGEST_SHARED_PAUSE_SECONDS = 600.0
# Each trial of a proven streak costs its owner a job, so these become rare.
_LONGEST_PROVEN_PAUSE_SECONDS = 86_400.0
_UNPROVEN_MEMORY_SECONDS = 600.0
_PROVEN_MEMORY_SECONDS = 86_400.0

_STREAK = 3
_LONGEST_STREAK = 48
_CHANCE = 1e-3
"""A streak is proven if the owner's failure rate elsewhere would make it less likely than this."""
_VOTES_NEEDED = 4
_VOTES_PER_OWNER = 2


class Run(NamedTuple):
    """A task, as evidence."""

    agent_id: str
    owner: str
    """Empty if its framework does not say. Its command then counts only in a trial."""
    work: str
    """The same in each attempt, so that one doomed job does not make a streak."""
    attempt: str
    """The same for the tasks of a gang."""
    by_operator: bool = False


@dataclass(slots=True)
class Tally:
    passes: int = 0
    failures: int = 0


@dataclass(slots=True)
class Streak:
    began: float
    """When the first of its tasks was launched."""
    last_failure: float = 0.0
    cause: str = ""
    reason: str = ""
    """Set once it is proven."""
    pause_seconds: float = 0.0
    trial_at: float = 0.0
    paused: bool = False
    probe: str = ""
    """The attempt on whose outcome its trial waits."""
    works: set[str] = field(default_factory=set)
    # What follows is the evidence of an owner's streak.
    needed: int = _STREAK
    baseline: Tally = field(default_factory=Tally)
    """Taken from the owner's tally, it leaves what has happened elsewhere since `began`."""
    by_operator: bool = False
    had_backlog: bool = False
    contradicted: bool = False
    """Another owner's command has done well on the agent since `began`."""

    @property
    def on_trial(self) -> bool:
        """Whether the agent may be given one task now."""
        return bool(self.pause_seconds) and not self.paused and not self.probe


@dataclass(slots=True)
class _Owner:
    tally: Tally = field(default_factory=Tally)
    needed: int = _STREAK
    """False alarms raise it, for an owner whose commands often fail by themselves."""
    last_failure: float = 0.0


@dataclass(slots=True)
class _Watched:
    run: Run
    launched_at: float
    forced: bool
    """It was launched during its owner's pause, and so could run nowhere else."""
    started: bool = False


class Suspicions:
    """While it `is_busy`, call `review` about once a second."""

    def __init__(self) -> None:
        self.streaks: dict[str, dict[str, Streak]] = {}
        """By agent id, and then by owner, `EVERYONE` or `LAUNCHES`."""
        self._owners: dict[str, _Owner] = {}
        self._watched: dict[str, _Watched] = {}
        """By launch id, oldest first."""
        self._members: Counter[str] = Counter()
        self._fallen: set[str] = set()
        """Attempts of which one task has ended. The rest of a gang fail because of that one."""
        self._changed: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self.streaks or self._watched)

    def quarantines(self, agent_id: str) -> dict[str, Streak]:
        """The streaks that have led to a pause."""
        return {s: each for s, each in self.streaks.get(agent_id, {}).items() if each.pause_seconds}

    def take_changed(self) -> list[str]:
        """The agents whose quarantines have changed."""
        changed, self._changed = sorted(self._changed), set()
        return changed

    def restore(self, agent_id: str, streaks: Mapping[str, Streak]) -> None:
        self.streaks[agent_id] = dict(streaks)
        self._changed.add(agent_id)

    def pardon(self, agent_id: str) -> None:
        for scope in list(self.streaks.get(agent_id, ())):
            self._drop(agent_id, scope)

    # What becomes of tasks

    def launched(self, launch_id: str, run: Run, now: float) -> None:
        streaks = self.streaks.get(run.agent_id, {})
        if not (run.owner or streaks):
            return
        own = streaks.get(run.owner)
        forced = bool(own and own.pause_seconds and not own.on_trial and own.probe != run.attempt)
        for scope in (LAUNCHES,) if forced else (LAUNCHES, EVERYONE, run.owner):
            if scope in streaks and streaks[scope].on_trial:
                streaks[scope].probe = run.attempt
                self._changed.add(run.agent_id)
        self._watched[launch_id] = _Watched(run, now, forced)
        self._members[run.attempt] += 1

    def started(self, launch_id: str, agent_id: str) -> None:
        if watched := self._watched.get(launch_id):
            watched.started = True
        self._drop(agent_id, LAUNCHES)

    def not_launched(self, launch_id: str, agent_id: str, why: str, now: float) -> None:
        """The agent could not start it, for a reason of its own."""
        streak = self.streaks.setdefault(agent_id, {}).setdefault(LAUNCHES, Streak(now))
        streak.last_failure, streak.cause = now, why
        watched = self._watched.get(launch_id)
        if not streak.pause_seconds:
            streak.works.add(watched.run.work if watched else launch_id)
        if watched and streak.probe == watched.run.attempt:
            self._pause(agent_id, streak, _LONGEST_SHARED_PAUSE_SECONDS, now)
        elif not streak.pause_seconds and len(streak.works) >= _STREAK:
            streak.reason = "every launch fails"
            self._pause(agent_id, streak, _LONGEST_SHARED_PAUSE_SECONDS, now)
        self.ended(launch_id)

    def succeeded(self, launch_id: str) -> None:
        if watched := self._watched.get(launch_id):
            self._passed(watched)
            self.ended(launch_id)

    def failed(self, launch_id: str, why: str, now: float, waiting: Iterable[str]) -> None:
        """Its command failed. `waiting` are the owners who have more work in line behind it."""
        watched = self._watched.get(launch_id)
        if watched and watched.run.attempt not in self._fallen:
            run = watched.run
            shared = self.streaks.get(run.agent_id, {}).get(EVERYONE)
            if shared and shared.probe == run.attempt:
                shared.last_failure, shared.cause = now, why
                self._pause(run.agent_id, shared, _LONGEST_SHARED_PAUSE_SECONDS, now)
            if run.owner:
                self._count_failure(watched, why, now, run.owner in waiting)
        self.ended(launch_id)

    def ended(self, launch_id: str) -> None:
        """In a way that says nothing of its agent."""
        if watched := self._watched.get(launch_id):
            self._fallen.add(watched.run.attempt)
            self._unwatch(launch_id)

    def review(self, now: float) -> None:
        """Streaks are judged here and not as they grow, so that other agents' news is in too."""
        while self._watched:
            launch_id, watched = next(iter(self._watched.items()))
            if now < watched.launched_at + QUICK_SECONDS:
                break
            if watched.started:
                self._passed(watched)
            self._unwatch(launch_id)
        for agent_id, streaks in list(self.streaks.items()):
            self._judge(agent_id, streaks, now)
            for scope, streak in list(streaks.items()):
                if _is_stale(streak, now):
                    self._drop(agent_id, scope)
                elif streak.paused and now >= streak.trial_at:
                    streak.paused = False
                    self._changed.add(agent_id)

    def validate(self) -> None:
        runs = [watched.run for watched in self._watched.values()]
        assert dict(self._members) == dict(Counter(run.attempt for run in runs))
        assert self._fallen <= self._members.keys()
        for streaks in self.streaks.values():
            assert streaks
            for streak in streaks.values():
                assert not streak.probe or (streak.probe in self._members and not streak.paused)

    # Evidence

    def _count_failure(self, watched: _Watched, why: str, now: float, backlog: bool) -> None:
        run = watched.run
        owner = self._owners.setdefault(run.owner, _Owner())
        if now > owner.last_failure + _UNPROVEN_MEMORY_SECONDS:
            owner.needed = _STREAK
        streaks = self.streaks.setdefault(run.agent_id, {})
        if run.owner not in streaks:
            baseline = Tally(owner.tally.passes, owner.tally.failures)
            streaks[run.owner] = Streak(
                watched.launched_at,
                needed=owner.needed,
                baseline=baseline,
                by_operator=run.by_operator,
            )
        streak = streaks[run.owner]
        owner.last_failure = now
        owner.tally.failures += 1
        streak.baseline.failures += 1
        if watched.forced:
            return
        streak.last_failure, streak.cause = now, why
        streak.had_backlog |= backlog
        if len(streak.works) < _LONGEST_STREAK:
            streak.works.add(run.work)
        longest = (
            _LONGEST_PROVEN_PAUSE_SECONDS if streak.reason else _LONGEST_UNPROVEN_PAUSE_SECONDS
        )
        if streak.probe == run.attempt:
            # Without a backlog no queue is being eaten: somebody is mending a script.
            self._pause(run.agent_id, streak, longest if backlog else streak.pause_seconds, now)
        elif not streak.pause_seconds and len(streak.works) >= streak.needed:
            self._pause(run.agent_id, streak, longest, now)

    def _passed(self, watched: _Watched) -> None:
        run = watched.run
        owner = self._owners.setdefault(run.owner, _Owner())
        owner.tally.passes += 1
        for scope, streak in list(self.streaks.get(run.agent_id, {}).items()):
            if watched.launched_at < streak.began:
                # It was launched while the agent may still have been sound, and not elsewhere.
                streak.baseline.passes += scope == run.owner
            elif scope == run.owner:
                if streak.pause_seconds:
                    owner.needed = max(owner.needed, min(2 * streak.needed, _LONGEST_STREAK))
                self._drop(run.agent_id, scope)
            elif scope == EVERYONE:
                self._drop(run.agent_id, scope)
            else:
                streak.contradicted = True

    def _judge(self, agent_id: str, streaks: dict[str, Streak], now: float) -> None:
        accusers = []
        for name, streak, rate in self._vouched(streaks):
            unlikely = streak.pause_seconds and rate ** len(streak.works) <= _CHANCE
            if unlikely and streak.had_backlog and not streak.reason:
                streak.reason = f"jobs of {name} fail at once there and not elsewhere"
                self._changed.add(agent_id)
            if not streak.contradicted:
                accusers.append(streak)
        # No team has the votes to take an agent from the others. An operator could drain it anyway.
        by_operator = next((each for each in accusers if each.by_operator and each.reason), None)
        votes = sum(min(len(each.works), _VOTES_PER_OWNER) for each in accusers)
        if EVERYONE in streaks or not (by_operator or votes >= _VOTES_NEEDED):
            return
        latest = max(accusers, key=lambda each: each.last_failure)
        reason = "jobs of several owners fail at once there and not elsewhere"
        shared = streaks[EVERYONE] = Streak(min(each.began for each in accusers), now, latest.cause)
        shared.reason = by_operator.reason if by_operator else reason
        self._pause(agent_id, shared, _LONGEST_SHARED_PAUSE_SECONDS, now)

    def _vouched(self, streaks: Mapping[str, Streak]) -> Iterator[tuple[str, Streak, float]]:
        """The streaks of owners whose commands have mostly done well elsewhere, and their rates."""
        for name, streak in streaks.items():
            if name in self._owners:
                tally = self._owners[name].tally
                passes = tally.passes - streak.baseline.passes
                failures = tally.failures - streak.baseline.failures
                # Until more is known, one command in four is taken to fail by itself.
                if passes > 3 * failures:
                    yield name, streak, (failures + 1) / (failures + passes + 4)

    # Bookkeeping

    def _pause(self, agent_id: str, streak: Streak, longest_seconds: float, now: float) -> None:
        grown = max(FIRST_PAUSE_SECONDS, _GROWTH * streak.pause_seconds)
        streak.pause_seconds = min(grown, longest_seconds)
        streak.trial_at, streak.paused, streak.probe = now + streak.pause_seconds, True, ""
        self._changed.add(agent_id)

    def _drop(self, agent_id: str, scope: str) -> None:
        streaks = self.streaks.get(agent_id)
        if streaks and scope in streaks:
            if streaks.pop(scope).pause_seconds:
                self._changed.add(agent_id)
            if not streaks:
                del self.streaks[agent_id]

    def _unwatch(self, launch_id: str) -> None:
        run = self._watched.pop(launch_id).run
        for streak in self.streaks.get(run.agent_id, {}).values():
            if streak.probe == run.attempt:
                streak.probe = ""
                self._changed.add(run.agent_id)
        self._members[run.attempt] -= 1
        if not self._members[run.attempt]:
            del self._members[run.attempt]
            self._fallen.discard(run.attempt)


def _is_stale(streak: Streak, now: float) -> bool:
    if streak.reason:
        return now >= streak.trial_at + _PROVEN_MEMORY_SECONDS
    if streak.pause_seconds and not streak.had_backlog:
        return now >= streak.trial_at
    return now >= max(streak.last_failure, streak.trial_at) + _UNPROVEN_MEMORY_SECONDS
