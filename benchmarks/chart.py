"""The chart: each contender's speed as a multiple of the best peer's, a panel for each suite."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.report import Results, Section

_OUR_COLORS = {"cuda": "#2e9e4f", "cuda-array": "#9bd4a5", "cpu-array": "#9cc3e6"}
_OUR_DEFAULT_COLOR = "#1565c0"
_PEER_MARKERS = {
    "sklearn": "s",
    "elkan": "D",
    "intelex": "^",
    "faiss": "v",
    "superkmeans": "P",
    "flashlib": "<",
    "flash-kmeans": ">",
    "cuml": "p",
    "faiss-gpu": "h",
}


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


def _draw_panel(panel: Axes, suite: str, section: Section) -> None:
    races = [race for race in section.races if race.speedup(race.subject)]
    roles = {name: entry.role for race in races for name, entry in race.entries.items()}
    for name, role in roles.items():
        points = [(ratio, y) for y, race in enumerate(races) if (ratio := race.speedup(name))]
        if not points:
            continue
        if role == "ours":
            color = _OUR_COLORS.get(name, _OUR_DEFAULT_COLOR)
            style = {"label": f"gpukmeans {name}", "color": color, "s": 60}
            style["zorder"] = 4 if name.endswith("-array") else 5
        else:
            style = {
                "label": name if role == "peer" else f"{name} ({role})",
                "marker": _PEER_MARKERS.get(name, "X"),
                "facecolor": "0.55" if role == "peer" else "white",
                "edgecolor": "0.35",
                "linewidth": 0.6,
                "s": 32,
                "zorder": 3,
            }
        panel.scatter(*zip(*points, strict=True), **style)
    for y, ratio in enumerate(section.speedups):
        panel.hlines(y, 1, ratio, color="0.75", linewidth=2.5, zorder=2)
        place = max(races[y].speedup(name) or 0 for name in roles), y
        label = f"{ratio:.1f}×" if ratio >= 1 else f"{ratio:.2f}×"
        panel.annotate(
            label,
            place,
            (8, 0),
            textcoords="offset points",
            va="center_baseline",
            color=_OUR_DEFAULT_COLOR,
        )
    mean = geometric_mean(section.speedups)
    panel.set_title(f"{suite}: {mean:.1f}× the best peer, in geometric mean", loc="left")
    panel.axvline(1, color="0.3", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.margins(x=0.1)
    panel.set_xlabel("speed ÷ the best peer's speed")
    panel.xaxis.set_major_locator(LogLocator(base=2, numticks=14))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(
        FuncFormatter(lambda x, _: f"{x:g}×" if x >= 1 else f"1/{1 / x:g}")
    )
    panel.set_yticks(range(len(races)), [race.name for race in races])
    panel.set_ylim(len(races) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)
    panel.grid(color="0.92")
    panel.set_axisbelow(True)
    panel.spines[["top", "right", "left"]].set_visible(False)
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
