"""Drawing replays side by side. It needs matplotlib, which the `plot` extra installs."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from prorata_core.errors import Invalid
from prorata_core.roles import parent
from prorata_sim.trace.history import History

_ROLES = 12
_SAMPLES_PER_POINT = 10
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def check_format(path: Path) -> None:
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise Invalid(f"cannot draw into {path}; end its name in .png, .svg or .pdf")


def draw(histories: Mapping[str, History], path: Path) -> None:
    figure = Figure(figsize=(11, 10), dpi=120, layout="constrained")
    axes = figure.subplot_mosaic([["use", "use"], ["waits", "shares"]], height_ratios=[2, 3])
    summaries = {_literal(policy): history.summary() for policy, history in histories.items()}
    _utilisation(axes["use"], {_literal(policy): h for policy, h in histories.items()}, summaries)
    _waits(axes["waits"], {_literal(policy): h for policy, h in histories.items()})
    _shares(axes["shares"], summaries)
    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False)
    figure.savefig(path)


def _literal(text: str) -> str:
    """Users' names are not formulas."""
    return text.replace("$", r"\$")


def _utilisation(
    panel: Axes, histories: Mapping[str, History], summaries: Mapping[str, Any]
) -> None:
    by_resource = next(iter(summaries.values()))["utilisation_by_resource"]
    resource = max(by_resource, key=by_resource.get)
    longest = max(history.makespan_seconds for history in histories.values())
    unit, seconds = next((unit for unit in _UNITS if longest >= 3 * unit[1]), _UNITS[-1])
    for policy, history in histories.items():
        starts = range(0, len(history.samples), _SAMPLES_PER_POINT)
        groups = [history.samples[start : start + _SAMPLES_PER_POINT] for start in starts]
        times = [start * history.sample_seconds / seconds for start in starts]
        used = [fmean(sample.allocated[resource] for sample in group) for group in groups]
        panel.step(times, used, label=policy, where="post")
    panel.set(title=f"Utilisation of {_literal(resource)}", xlabel=unit, ylim=(0, 1.03))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _waits(panel: Axes, histories: Mapping[str, History]) -> None:
    for policy, history in histories.items():
        waits = history.waits()
        started = [(index + 1) / len(history.jobs) for index in range(len(waits))]
        panel.step([0, *waits], [0, *started], label=policy, where="post")
    panel.set_xscale("symlog", linthresh=1)
    panel.set(title="Jobs started within a wait", xlabel="seconds", ylim=(0, 1.03))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _shares(panel: Axes, summaries: Mapping[str, Any]) -> None:
    first = next(iter(summaries.values()))["roles"]
    suffix = "_while_waiting" if any(r["due_while_waiting"] for r in first.values()) else ""
    chosen = sorted(first, key=lambda role: (bool(parent(role)), -first[role]["jobs"]))[:_ROLES]
    roles = [role for role in first if role in chosen]
    height = 0.8 / len(summaries)
    for index, (policy, summary) in enumerate(summaries.items()):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(roles))]
        shares, dues = (
            [summary["roles"][r][key + suffix] or 0 for r in roles] for key in ("share", "due")
        )
        panel.barh(places, shares, height, label=policy)
        panel.plot(dues, places, "kD", markersize=4, label=None if index else "due")
    panel.set_yticks(range(len(roles)), map(_literal, roles))
    panel.invert_yaxis()
    panel.set(title="Share against due" + suffix.replace("_", " "))
    panel.xaxis.set_major_formatter(PercentFormatter(1))
