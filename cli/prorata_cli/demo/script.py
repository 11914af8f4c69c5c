"""Who takes part, and what each is due."""

from collections.abc import Mapping
from dataclasses import dataclass

NODES = 3
CPUS_PER_NODE = 4
TOLERANCE = 0.05

WEIGHTS = {"eng": 3, "eng/ads": 2, "eng/build": 1, "sales": 1}
TEAMS = ("eng/ads", "eng/build", "sales")


@dataclass(frozen=True, slots=True)
class Act:
    title: str
    moral: str
    due: Mapping[str, float]
    """A team that is due nothing wants nothing."""

    def misses(self, shares: Mapping[str, float]) -> list[str]:
        return [
            team for team, due in self.due.items() if abs(shares.get(team, 0) - due) > TOLERANCE
        ]


ACTS = (
    Act(
        "All three teams want the whole cluster",
        "eng gets 3 parts to sales's 1. Within eng, ads gets 2 to build's 1.",
        {"eng/ads": 0.50, "eng/build": 0.25, "sales": 0.25},
    ),
    Act(
        "ads goes quiet",
        "What ads left stays in eng: build takes it, and sales gets no more.",
        {"eng/ads": 0.0, "eng/build": 0.75, "sales": 0.25},
    ),
)
