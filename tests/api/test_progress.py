import io
import sys
from types import ModuleType

import pytest

from gpukmeans import KMeans, elbow
from tests.support.blobs import grid_blobs, stuck_start

X, CLASSES = grid_blobs(6)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(params=["terminal", "notebook"])
def watch(request, monkeypatch):
    """A function that makes stderr a watched screen, and returns it."""

    def start():
        screen = Terminal() if request.param == "terminal" else io.StringIO()
        monkeypatch.setattr(sys, "stderr", screen)
        if request.param == "notebook":
            monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
        # tqdm's monitor thread would outlive the test, and make later forks warn.
        monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
        return screen

    return start


def test_the_default_is_silent(watch, capsys):
    screen = watch()
    KMeans(6).fit(X)
    elbow(X)
    assert screen.getvalue() == capsys.readouterr().out == ""


def test_a_watched_fit_shows_each_stage_in_a_bar(watch, capsys):
    screen = watch()
    model = KMeans(6, n_init=2, verbose=1, random_state=0).fit(X)
    frames = screen.getvalue().split("\r")
    assert sum(frame.startswith("Seeding") and "0/6" in frame for frame in frames) == 2
    assert frames[-1].startswith("Start 2 of 2")
    assert f"inertia {model.inertia_:.6g}" in frames[-1]
    assert capsys.readouterr().out == ""
    assert model.inertia_ == KMeans(6, n_init=2, random_state=0).fit(X).inertia_


def test_a_watched_sweep_shows_one_bar(watch):
    screen = watch()
    elbow(X, range(2, 9), verbose=1)
    assert screen.getvalue().count("\n") == 1
    assert "7/7" in screen.getvalue()


def test_a_log_gets_lines(capsys):
    model = KMeans(6, init=stuck_start(X, CLASSES), refine=True, verbose=1).fit(X)
    output = capsys.readouterr()
    lines = output.out.splitlines()
    assert lines[0] == "Initialization complete"
    assert sum(line.startswith("Iteration ") for line in lines) == model.n_iter_
    assert lines[-1] == f"Swapped centers, inertia {model.inertia_}."
    assert output.err == ""

    result = elbow(X, [2, 3], verbose=1)
    assert capsys.readouterr().out.splitlines()[1] == f"Clusters 3, inertia {result.inertias[1]}."
