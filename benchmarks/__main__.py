"""Compare gpukmeans with its peers: print a table, write JSON and draw a chart."""

import argparse
import os
import pkgutil
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

import benchmarks
from benchmarks import machine, report, workloads
from benchmarks.contenders import CONTENDERS, is_installed
from benchmarks.suite import SUITES, Options, Race, Row, Step


def main(argv: Sequence[str]) -> int:
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name not in ("__main__", "chart"):
            import_module(f"benchmarks.{module.name}")
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.avx2 and not machine.is_held_to_avx2():
        # The libraries read these variables as they load.
        environment = os.environ | machine.AVX2_ENVIRONMENT
        return subprocess.call([sys.executable, "-m", "benchmarks", *argv], env=environment)
    names = args.suites or ([] if args.load else ["core", "gpu"][: 1 + machine.has_gpu()])
    try:
        steps = list(_find_steps(names))
        if args.repeats < 1 or args.scale <= 0:
            raise ValueError("--repeats and --scale must be positive")
        chosen = workloads.parse(*args.workloads)
        results = report.Results.load(args.load)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    out = args.out or Path("results", "-".join(names + ["avx2"] * args.avx2) or "merged")
    options = Options(args.scale, args.repeats, args.contenders, args.data)
    faults = _run(steps, chosen, options, results, Path(f"{out}.json"))
    _write(results, out)
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    return 1 if faults else 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(SUITES)}; all; or one step, such as limits.threads "
        "(default: core, and gpu where there is one)",
    )
    add(
        "-w",
        "--workloads",
        nargs="+",
        default=[],
        metavar="NAME",
        help=f"in place of the suite's own: {', '.join([*workloads.NAMED, *workloads.GROUPS])}, "
        "or a shape such as mixture:300000x48:k=200",
    )
    add(
        "-c",
        "--contenders",
        nargs="+",
        default=[],
        choices=list(CONTENDERS),
        metavar="NAME",
        help=f"only these, of {', '.join(CONTENDERS)}",
    )
    add("-r", "--repeats", type=int, default=3, help="timed runs for each median (default: 3)")
    add("--scale", type=float, default=1.0, help="a factor on every row count")
    add("--data", type=Path, metavar="FOLDER", help="for clusters: .npz files that hold X and y")
    add("--avx2", action="store_true", help="hold Numba and the peers to AVX2")
    add(
        "--load",
        nargs="+",
        default=[],
        type=Path,
        metavar="JSON",
        help="merge saved results, the later winning; with no suite, only report them",
    )
    add("-o", "--out", type=Path, help="write OUT.md, OUT.json, OUT.png (default: results/SUITE)")
    return parser


def _find_steps(names: list[str]) -> Iterator[tuple[str, Step]]:
    """A name also stands for the suites that extend it: gpu includes gpu-limits."""
    known = [(suite, step) for suite, steps in SUITES.items() for step in steps]
    for name in names:
        if name == "all":
            # `lloyd` includes `core`.
            runnable = (pair for pair in known if machine.has_gpu() or not pair[1].needs_gpu)
            yield from (pair for pair in runnable if pair[0] != "core")
            continue
        found = [
            (suite, step)
            for suite, step in known
            if name in (suite, suite.partition("-")[0], f"{suite}.{step.measure.__name__}")
        ]
        if not found:
            raise ValueError(f"unknown suite {name!r}: give one of {', '.join(SUITES)}, or all")
        if any(step.needs_gpu for _, step in found) and not machine.has_gpu():
            raise ValueError(f"the suite {name!r} needs a CUDA GPU, and none can be used here")
        yield from found


def _run(
    steps: list[tuple[str, Step]],
    chosen: list[workloads.Workload],
    options: Options,
    results: report.Results,
    path: Path,
) -> list[str]:
    """Go on past a failure, and save as the rows come. Returns what went wrong."""
    faults = []
    earlier_machines = results.machines
    for suite, step in steps:
        title = suite + ", AVX2" * machine.is_held_to_avx2()
        cases = [partial(step.measure, w.scaled(options.scale)) for w in chosen or step.workloads]
        for case in cases if step.workloads else [step.measure]:
            try:
                for row in case(options):
                    print(f"[{title}] {report.one_line(row)}", file=sys.stderr, flush=True)
                    faults += _faults_in(row)
                    results.add(title, [step.method], row)
                    results.machines = [*earlier_machines, machine.describe()]
                    results.save(path)
            except Exception as error:
                traceback.print_exc()
                faults.append(f"{suite}.{step.measure.__name__}: {error!r}")
    return faults


def _faults_in(row: Row) -> Iterator[str]:
    for name, entry in row.entries.items() if isinstance(row, Race) else ():
        if entry.role == "ours" and (entry.error or entry.quality.get("wrong")):
            yield f"{name} on {row.name}: {entry.error or 'wrong labels'}"


def _write(results: report.Results, out: Path) -> None:
    text = report.markdown(results)
    print(text)
    results.save(Path(f"{out}.json"))
    Path(f"{out}.md").write_text(text, "utf-8")
    written = f"Wrote {out}.md, {out}.json"
    if is_installed("matplotlib"):
        from benchmarks import chart

        written += f", {out}.png" * chart.draw(results, Path(f"{out}.png"))
    print(written, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
