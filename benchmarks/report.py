"""Results: kept as JSON, merged, and shown as Markdown."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self, get_args

from benchmarks.contenders import Role
from benchmarks.suite import Entry, Figure, Race, Row


@dataclass
class Section:
    """One suite's results."""

    methods: list[str] = field(default_factory=list)
    rows: dict[str, Row] = field(default_factory=dict)

    @property
    def races(self) -> list[Race]:
        return [row for row in self.rows.values() if isinstance(row, Race)]

    @property
    def roles(self) -> dict[str, Role]:
        """Of its contenders, ours first."""
        roles = {name: entry.role for race in self.races for name, entry in race.entries.items()}
        return dict(sorted(roles.items(), key=lambda item: get_args(Role).index(item[1])))

    @property
    def speedups(self) -> list[float]:
        return [ratio for race in self.races if (ratio := race.speedup(race.subject))]


@dataclass
class Results:
    machines: list[dict[str, Any]] = field(default_factory=list)
    sections: dict[str, Section] = field(default_factory=dict)

    def add(self, suite: str, methods: Iterable[str], row: Row) -> None:
        """A row replaces an earlier one of the same name."""
        section = self.sections.setdefault(suite, Section())
        section.methods += [method for method in methods if method not in section.methods]
        section.rows[row.name] = row

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n", "utf-8")

    @classmethod
    def load(cls, paths: Iterable[Path]) -> Self:
        results = cls()
        for path in paths:
            saved = json.loads(path.read_text("utf-8"))
            results.machines += saved["machines"]
            for suite, section in saved["sections"].items():
                for row in section["rows"].values():
                    results.add(suite, section["methods"], _read_row(row))
        return results


def _read_row(saved: dict[str, Any]) -> Row:
    if "entries" not in saved:
        return Figure(**saved)
    entries = {name: Entry(**entry) for name, entry in saved["entries"].items()}
    return Race(**saved | {"entries": entries})


def markdown(results: Results) -> str:
    parts = []
    for suite, section in results.sections.items():
        parts += [f"## {suite}", " ".join(section.methods)]
        if section.races:
            parts += _report_races(section)
        if figures := [row for row in section.rows.values() if isinstance(row, Figure)]:
            parts.append(table(["measure", "value", "target"], map(_figure_cells, figures)))
    parts += ["## Machine", *dict.fromkeys(map(_describe, results.machines))]
    return "\n\n".join(parts) + "\n"


def _report_races(section: Section) -> Iterator[str]:
    yield _race_table(section, _time_cell, {"best peer ÷ ours": _ratio_cell})
    yield _summary(section)
    if rows := [cells for name in section.roles if (cells := _comparison(section, name))]:
        header = ["in geometric mean", "rows", "its time ÷ ours", "its inertia ÷ ours"]
        yield table(header, rows)
    if any(entry.quality for race in section.races for entry in race.entries.values()):
        yield "Quality, by float64 distances over all rows:"
        yield _race_table(section, _quality_cell, {})
    for race in section.races:
        for name, entry in race.entries.items():
            if entry.error:
                yield f"Failed: {name} on {race.name}: `{entry.error}`"


def _summary(section: Section) -> str:
    """It says what a headline figure must say with it."""
    races = [race for race in section.races if race.speedup(race.subject)]
    if not races:
        return "No ratio: it takes a run of ours and a peer's."
    peers = list(dict.fromkeys(name for race in races for name in race.peers))
    against = f"the fastest in each row of {', '.join(peers)}" if peers[1:] else f"{peers[0]} alone"
    cores = " or ".join(sorted({str(race.n_cores or "unknown") for race in races}))
    return (
        f"Warm, against {against}: geometric mean {geometric_mean(section.speedups):.2f}×, "
        f"minimum {min(section.speedups):.2f}× (rows: {len(races)}, CPU cores: {cores})."
    )


def _comparison(section: Section, name: str) -> list[str]:
    """Another library against ours, over the races that both finished."""
    times, inertias = [], []
    for race in section.races:
        its, ours = race.finishers.get(name), race.finishers.get(race.subject or "")
        if its and ours and its.role != "ours":
            times.append(its.seconds / ours.seconds)
            if min(its.quality.get("inertia", 0), ours.quality.get("inertia", 0)) > 0:
                inertias.append(its.quality["inertia"] / ours.quality["inertia"])
    if not times:
        return []
    inertia = f"{geometric_mean(inertias):.4f}×" if inertias else ""
    return [_title(section, name), str(len(times)), f"{geometric_mean(times):.2f}×", inertia]


def one_line(row: Row) -> str:
    if isinstance(row, Figure):
        return "  ".join(_figure_cells(row))
    times = ", ".join(f"{name} {_time_cell(entry)}" for name, entry in row.entries.items())
    return f"{row.name}: {times}; {_ratio_cell(row)}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads as well in a terminal."""
    lines = [header, *rows]
    first, *widths = (max(4, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, widths)])} |"
        for name, *cells in lines
    )


def _race_table(
    section: Section, cell: Callable[[Entry], str], more: dict[str, Callable[[Race], str]]
) -> str:
    """A row for each race, a column for each contender, and `more` columns."""

    def cells(race: Race) -> list[str]:
        own = (cell(race.entries[name]) if name in race.entries else "" for name in section.roles)
        return [race.name, *own, *(column(race) for column in more.values())]

    titles = (_title(section, name) for name in section.roles)
    return table(["workload", *titles, *more], map(cells, section.races))


def _title(section: Section, name: str) -> str:
    return name + " (approximate)" * (section.roles[name] == "approximate")


_QUALITY_FORMATS = {"inertia": "{:.7g}", "wrong": "{:.2g}% wrong", "iterations": "{:.0f} it."}


def _quality_cell(entry: Entry) -> str:
    shown = {name: value * (100 if name == "wrong" else 1) for name, value in entry.quality.items()}
    return ", ".join(_QUALITY_FORMATS[name].format(value) for name, value in shown.items())


def _time_cell(entry: Entry) -> str:
    if entry.error:
        return "failed"
    factor, unit = next(
        (pair for pair in [(1, "s"), (1e3, "ms")] if entry.seconds * pair[0] >= 0.9995), (1e6, "µs")
    )
    return f"{entry.seconds * factor:.3g} {unit}"


def _ratio_cell(race: Race) -> str:
    ratio = race.speedup(race.subject)
    return "" if ratio is None else f"{ratio:.2f}× {race.best_peer}"


def _figure_cells(figure: Figure) -> list[str]:
    def amount(value: float) -> str:
        number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return number + (figure.unit if figure.unit in "×%" else f" {figure.unit}")

    target = ""
    if figure.at_most is not None:
        target = f"≤ {amount(figure.at_most)}" + ", missed" * (figure.value > figure.at_most)
    elif figure.at_least is not None:
        target = f"≥ {amount(figure.at_least)}" + ", missed" * (figure.value < figure.at_least)
    return [figure.name, amount(figure.value), target]


def _describe(machine: dict[str, Any]) -> str:
    hardware = f"{machine['cpu']}, {machine['cores']} cores"
    hardware += ", held to AVX2" * machine["held_to_avx2"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    kernels = sorted({pool["kernel"] for pool in machine["thread_pools"] if pool["kernel"]})
    return (
        f"{hardware}; {machine['gpu'] or 'no GPU'}; {machine['system']}. {versions}. "
        f"BLAS kernel: {', '.join(kernels) or 'unknown'}."
    )
