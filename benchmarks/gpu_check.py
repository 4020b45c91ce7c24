"""All the checks that need a CUDA card, by default in under 8 minutes. Run as `make gpu-check`."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.machine import find_gpu_problem
from benchmarks.report import table

TOTAL_SECONDS = 465
_TESTS_PASSED = r"\d+ passed"
"""pytest also succeeds when it skips every test."""

_SMOKE_TESTS = "tests/engines/cuda/test_smoke.py"
_LARGE_TESTS = "tests/engines/cuda/test_on_card.py"
"""These need the card's memory to themselves."""

# Warnings are errors in the tests, and other projects' plugins give some.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


class Check(NamedTuple):
    name: str
    command: list[str]
    seconds: float
    """Its time limit."""
    must_print: str = ""


def missing_packages(test_file: Path) -> list[str]:
    """Those that the file imports, which would make it fail even if it has no GPU test."""
    names = re.findall(r"^(?:import|from) (\w+)", test_file.read_text("utf-8"), re.MULTILINE)
    return sorted({name for name in names if find_spec(name) is None})


def _checks() -> list[Check]:
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-header", "-m", "gpu"]
    smoke = [*pytest, _SMOKE_TESTS]
    left_out = [_SMOKE_TESTS, _LARGE_TESTS]
    for path in sorted(Path("tests").rglob("test_*.py")):
        if missing := missing_packages(path):
            print(f"{path} is left out: it needs {', '.join(missing)}.")
            left_out.append(str(path))
    tests = [*pytest, "--continue-on-collection-errors", *(f"--ignore={path}" for path in left_out)]
    if find_spec("xdist"):  # these tests are small, and spend their time compiling kernels
        tests += ["-p", "xdist", "-n", "auto", "--maxprocesses", "8"]
    # Libraries probe the driver with calls that may fail.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", *smoke]
    # The array engine would take much of the time, and no target depends on it.
    contenders = ["cuda", "auto", "flashlib", "flash-kmeans", "cuml", "faiss-gpu", "sklearn"]
    benchmark = [sys.executable, "-m", "benchmarks", "gpu", "--contenders", *contenders]
    return [
        Check("smoke", smoke, 60, _TESTS_PASSED),
        Check("tests", tests, 150, _TESTS_PASSED),
        Check("large", [*pytest, _LARGE_TESTS], 60, _TESTS_PASSED),
        Check("sanitizer", sanitizer, 45, _TESTS_PASSED),
        Check("benchmark", benchmark, TOTAL_SECONDS),
    ]


def run_checks(checks: list[Check], logs: Path, patience: float = 1) -> int:
    """Run every check, whatever became of those before it. Returns an exit status.

    `patience` multiplies the time limits.
    """
    logs.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience * TOTAL_SECONDS
    rows = []
    for check in checks:
        start = time.monotonic()
        print(f"== {check.name}", flush=True)
        seconds = min(patience * check.seconds, deadline - start)
        outcome = _run(check, seconds, logs / f"{check.name}.log")
        rows.append([check.name, outcome, f"{time.monotonic() - start:.0f} s"])
    print(f"\nThe whole logs are in {logs}.\n\n{table(['check', 'outcome', 'time'], rows)}")
    return int(any(outcome not in ("passed", "not installed") for _, outcome, _ in rows))


def _run(check: Check, seconds: float, log: Path) -> str:
    if shutil.which(check.command[0]) is None:
        return "not installed"
    with log.open("wb") as file:
        process = subprocess.Popen(
            check.command,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | _ENVIRONMENT,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # Its children too, which would keep hold of the card.
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()
            process.wait()
    output = log.read_text("utf-8", "replace")
    print("\n".join(output.splitlines()[-80:]), flush=True)
    if status is None:
        return "TIMED OUT"
    return "passed" if status == 0 and re.search(check.must_print, output) else "FAILED"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=TOTAL_SECONDS / 60, help="for all checks")
    patience = parser.parse_args().minutes * 60 / TOTAL_SECONDS
    if problem := find_gpu_problem():
        sys.exit(f"Nothing was checked: {problem}")
    sys.exit(run_checks(_checks(), Path("results", "gpu-check"), patience))
