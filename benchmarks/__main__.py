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
from importlib.util import find_spec
from pathlib import Path

import gpukmeans
from benchmarks import machine, report, suites, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.suite import STEPS, Options, Race, Row, Step


def main(argv: Sequence[str]) -> int:
    for module in pkgutil.iter_modules(suites.__path__):
        import_module(f"benchmarks.suites.{module.name}")
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.avx2 and not machine.is_held_to_avx2():
        # The libraries read these variables as they load.
        environment = os.environ | machine.AVX2_ENVIRONMENT
        return subprocess.call([sys.executable, "-m", "benchmarks", *argv], env=environment)
    names = args.suites or ([] if args.load else ["core", "gpu"][: 1 + machine.has_gpu()])
    try:
        steps = [step for name in names for step in _find_steps(name)]
        if args.repeats < 1 or args.scale <= 0:
            raise ValueError("--repeats and --scale must be positive")
        steps = _with_workloads(steps, args.workloads, args.data)
        results = report.Results.load(args.load)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    out = args.out or Path("results", "-".join(names + ["avx2"] * args.avx2) or "merged")
    options = Options(args.scale, args.repeats, args.contenders)
    if steps:
        gpukmeans.precompile()  # or "auto" would time the array engine
    faults = _run(steps, options, results, Path(f"{out}.json"))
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
        help=f"{_list_suites()}; all; or one step, such as limits.threads "
        "(default: core, and gpu where there is one)",
    )
    add(
        "-w",
        "--workloads",
        nargs="+",
        default=[],
        metavar="NAME",
        help=f"in place of the suite's own: {', '.join([*workloads.NAMED, *workloads.GROUPS])}, "
        "or a shape such as mixture:300000x48:k=200 or tf-idf:5000x2000:k=8",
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


def _list_suites() -> str:
    return ", ".join(dict.fromkeys(step.suite for step in STEPS))


def _find_steps(name: str) -> list[Step]:
    """A name also stands for the suites that extend it: gpu includes gpu-limits."""
    if name == "all":
        runnable = (step for step in STEPS if machine.has_gpu() or not step.needs_gpu)
        return [step for step in runnable if step.suite != "core"]  # `lloyd` includes it
    found = [step for step in STEPS if name in (str(step), step.suite, step.suite.split("-")[0])]
    if not found:
        raise ValueError(f"unknown suite {name!r}: give one of {_list_suites()}, or all")
    if any(step.needs_gpu for step in found) and not machine.has_gpu():
        raise ValueError(f"the suite {name!r} needs a CUDA GPU, and none can be used here")
    return found


def _with_workloads(steps: list[Step], texts: list[str], folder: Path | None) -> list[Step]:
    """The chosen workloads replace those of their own form: dense, sparse or labelled."""
    chosen = workloads.parse(*texts)
    if folder:
        if not (paths := sorted(folder.glob("*.npz"))):
            raise ValueError(f"there is no .npz file in {folder}")
        chosen += map(workloads.from_file, paths)
    for workload in chosen:
        if not any(step.takes(workload) for step in steps):
            raise ValueError(f"none of these suites takes {workload.kind.form} data: {workload}")
    return [
        step._replace(workloads=list(filter(step.takes, chosen)) or step.workloads)
        for step in steps
    ]


def _run(steps: list[Step], options: Options, results: report.Results, path: Path) -> list[str]:
    """Go on past a failure, and save as the rows come. Returns what went wrong."""
    faults: list[str] = []
    earlier_machines = results.machines
    for step in steps:
        title = step.suite + ", AVX2" * machine.is_held_to_avx2()
        cases = [partial(step.measure, w.scaled(options.scale)) for w in step.workloads]
        for case in cases or [step.measure]:
            try:
                for row in case(options):
                    print(f"[{title}] {report.one_line(row)}", file=sys.stderr, flush=True)
                    faults += _faults_in(row)
                    results.add(title, [step.method], row)
                    results.machines = [*earlier_machines, machine.describe()]
                    results.save(path)
            except Exception as error:
                traceback.print_exc()
                faults.append(f"{step}: {error!r}")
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
    if find_spec("matplotlib"):
        from benchmarks import chart

        written += f", {out}.png" * chart.draw(results, Path(f"{out}.png"))
    print(written, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
