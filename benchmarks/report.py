"""Results: kept as JSON, merged, and shown as Markdown."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self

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
    def figures(self) -> list[Figure]:
        return [row for row in self.rows.values() if isinstance(row, Figure)]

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
    return Race(saved["name"], {name: Entry(**entry) for name, entry in saved["entries"].items()})


def markdown(results: Results) -> str:
    parts = []
    for suite, section in results.sections.items():
        parts += [f"## {suite}", " ".join(section.methods)]
        if section.races:
            parts += [_times_table(section.races), summary(section), _quality_table(section.races)]
            parts += [f"Failed: {failure}" for race in section.races for failure in _failures(race)]
        if section.figures:
            parts.append(table(["measure", "value", "target"], map(_figure_cells, section.figures)))
    parts += ["## Machine", *dict.fromkeys(map(_describe, results.machines))]
    return "\n\n".join(part for part in parts if part) + "\n"


def summary(section: Section) -> str:
    ratios = section.speedups
    if not ratios:
        return "No ratio: it takes a run of ours and a peer's."
    return (
        f"Against the best peer: geometric mean {geometric_mean(ratios):.2f}×, "
        f"minimum {min(ratios):.2f}× (rows: {len(ratios)})."
    )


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


def _times_table(races: list[Race]) -> str:
    roles = {name: entry.role for race in races for name, entry in race.entries.items()}
    names = sorted(roles, key=lambda name: ["ours", "peer", "approximate"].index(roles[name]))
    titles = [name + " (approximate)" * (roles[name] == "approximate") for name in names]
    return table(
        ["workload", *titles, "best peer ÷ ours"],
        (
            [race.name, *(_time_cell(race.entries.get(name)) for name in names), _ratio_cell(race)]
            for race in races
        ),
    )


def _quality_table(races: list[Race]) -> str:
    races = [race for race in races if any(entry.quality for entry in race.entries.values())]
    if not races:
        return ""
    names = list(dict.fromkeys(name for race in races for name in race.entries))

    def cells(race: Race) -> list[str]:
        entries = (race.entries.get(name) for name in names)
        return [race.name, *(_quality_cell(entry.quality if entry else {}) for entry in entries)]

    legend = "Quality, by float64 distances over all rows:"
    return f"{legend}\n\n{table(['workload', *names], map(cells, races))}"


_QUALITY_FORMATS = {"inertia": "{:.7g}", "wrong": "{}% wrong", "iterations": "{:g} it."}


def _quality_cell(quality: dict[str, float]) -> str:
    return ", ".join(
        _QUALITY_FORMATS.get(name, name + " {:.4g}").format(
            f"{100 * value:.2g}" if name == "wrong" else value
        )
        for name, value in quality.items()
    )


def _time_cell(entry: Entry | None) -> str:
    if entry is None or not entry.runs:
        return "failed" if entry and entry.error else ""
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


def _failures(race: Race) -> list[str]:
    entries = race.entries.items()
    return [f"{name} on {race.name}: `{entry.error}`" for name, entry in entries if entry.error]


def _describe(machine: dict[str, Any]) -> str:
    hardware = f"{machine['cpu']}, {machine['cores']} cores"
    hardware += ", held to AVX2" * machine["held_to_avx2"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    kernels = sorted({pool["kernel"] for pool in machine["thread_pools"] if pool["kernel"]})
    return (
        f"{hardware}; {machine['gpu'] or 'no GPU'}; {machine['system']}. {versions}. "
        f"BLAS kernel: {', '.join(kernels) or 'unknown'}."
    )
