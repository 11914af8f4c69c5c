"""Letting past use lower a role's weight, by the formula of Slurm's classic fair share.

    factor = 2 ** (-use / due)

`use` is the role's dominant share, averaged over a past that fades with its `usage_half_life`.
`due` is the share that its weight gives it among the roles that have settings.
"""

import math
from collections import defaultdict
from functools import partial

from prorata_core.records import Record
from prorata_core.roles import lineage, parent
from prorata_master.protocol.resources import roles
from prorata_master.protocol.state.ledger import PastUse
from prorata_master.protocol.state.state import State

KIND = "past use"

_SAMPLES_PER_HALF_LIFE = 20
_SOONEST_SECONDS = 1.0
_LATEST_SECONDS = 60.0
_LEAST_FACTOR = 0.001


def follow(state: State) -> None:
    """Call it at each step. It starts the sampling once a role has a half-life."""
    if state.half_lives_changed:
        state.half_lives_changed = False
        _sample(state)


def restore(state: State, role: str, record: Record) -> None:
    state.past_use[role] = PastUse(record["share"], record["as_of"])


def _sample(state: State) -> None:
    half_lives = {r: s for r, c in state.roles.items() if (s := c.usage_half_life_seconds)}
    for role in sorted(state.past_use.keys() - half_lives.keys()):
        del state.past_use[role]
        state.store(KIND, role, None)
    if not half_lives:
        return
    seconds = min(min(half_lives.values()) / _SAMPLES_PER_HALF_LIFE, _LATEST_SECONDS)
    seconds = max(seconds, _SOONEST_SECONDS)
    # Until the agents are back after a restart, what the roles hold is not known.
    if not (state.recovering or state.store_failure):
        _add_shares(state, half_lives, 2 * seconds)
    _set_weights(state)
    state.after(seconds, KIND, partial(_sample, state))


def _add_shares(state: State, half_lives: dict[str, float], most_seconds: float) -> None:
    """A sample stands for at most `most_seconds`: the cluster may have been down since the last."""
    shares = {entry.role: entry.share for entry in state.allocator.report_on(half_lives).roles}
    for role, half_life in half_lives.items():
        past = state.past_use.setdefault(role, PastUse(0.0, state.now))
        elapsed = max(state.now - past.as_of, 0)
        kept = 0.5 ** (elapsed / half_life)
        added = 1 - 0.5 ** (min(elapsed, most_seconds) / half_life)
        past.share, past.as_of = kept * past.share + added * shares.get(role, 0), state.now
        state.store(KIND, role, {"share": past.share, "as_of": past.as_of})


def _set_weights(state: State) -> None:
    weights = {r: roles.config_of(state, r).weight for role in state.roles for r in lineage(role)}
    siblings = defaultdict[str, float](float)
    for role, weight in weights.items():
        siblings[parent(role)] += weight
    for role, past in state.past_use.items():
        due = math.prod(weights[each] / siblings[parent(each)] for each in lineage(role))
        past.factor = max(round(2 ** (-past.share / due), 3), _LEAST_FACTOR) if due else 1.0
    roles.apply_policies(state, {role: state.roles[role] for role in state.past_use})
