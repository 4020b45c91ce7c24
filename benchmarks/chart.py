"""The chart: each contender's speed as a multiple of the best peer's, a panel for each suite."""

from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.contenders import CONTENDERS, Role
from benchmarks.report import Results, Section

_OUR_COLORS = {"cuda": "#2e9e4f", "cuda-array": "#9bd4a5", "cpu-array": "#9cc3e6"}
_BLUE = "#1565c0"
_PEERS = [name for name, contender in CONTENDERS.items() if not contender.is_ours]
_MARKERS = dict(zip(_PEERS, cycle("sD^vXP<>dphH")))


def draw(results: Results, path: Path) -> bool:
    """Returns whether there was any ratio to draw."""
    sections = {name: section for name, section in results.sections.items() if section.speedups}
    if not sections:
        return False
    heights = [1.2 + 0.3 * max(len(section.races), 3) for section in sections.values()]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    panels = figure.subplots(len(sections), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, section) in zip(panels, sections.items(), strict=True):
        _draw_panel(panel, name, section)
    figure.savefig(path, dpi=130)
    return True


def _style(name: str, role: Role) -> dict[str, Any]:
    if role == "ours":
        color, layer = _OUR_COLORS.get(name, _BLUE), 4 if name.endswith("-array") else 5
        return {"label": f"gpukmeans {name}", "color": color, "s": 60, "zorder": layer}
    label, fill = (name, "0.55") if role == "peer" else (f"{name} ({role})", "white")
    return {"label": label, "marker": _MARKERS.get(name), "c": fill, "ec": "0.35", "zorder": 3}


def _draw_panel(panel: Axes, suite: str, section: Section) -> None:
    races = [race for race in section.races if race.speedup(race.subject)]
    for name, role in section.roles.items():
        points = [(ratio, y) for y, race in enumerate(races) if (ratio := race.speedup(name))]
        if points:
            panel.scatter(*zip(*points, strict=True), **_style(name, role))
    ours = [name for name, role in section.roles.items() if role == "ours"]
    for y, ratio in enumerate(section.speedups):
        panel.hlines(y, 1, ratio, color="0.75", linewidth=2.5, zorder=2)
        place = max(races[y].speedup(name) or 0 for name in ours), y
        label = f"{ratio:.1f}×" if ratio >= 1 else f"{ratio:.2f}×"
        panel.annotate(label, place, (8, -3), textcoords="offset points", color=_BLUE)
    mean = geometric_mean(section.speedups)
    panel.set_title(f"{suite}: {mean:.1f}× the best peer, in geometric mean", loc="left")
    panel.axvline(1, color="0.3", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.margins(x=0.1)
    panel.set_xlabel("speed ÷ the best peer's speed")
    panel.xaxis.set_major_locator(LogLocator(base=2, numticks=14))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(lambda x, _: f"{x:g}×" if x >= 1 else f"1/{1 / x:g}")
    panel.set_yticks(range(len(races)), [race.name for race in races])
    panel.set_ylim(len(races) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)
    panel.grid(color="0.92")
    panel.set_axisbelow(True)
    panel.spines[["top", "right", "left"]].set_visible(False)
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
