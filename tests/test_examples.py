import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.support.reference import mixture

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A function that runs an example with its pictures in `tmp_path`, and gives its output."""

    def run_example(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    plt.switch_backend("agg")
    yield run_example
    plt.close("all")


def test_tutorial(run, tmp_path):
    output = run("tutorial.py")
    changes = [int(count) for count in re.findall(r"(\d+) labels changed", output)]
    assert (changes[0], changes[-1]) == (100, 0)
    raw, standardised = map(int, re.findall(r"Accuracy at k=2: (\d+)/569", output))
    assert raw == 486
    for claim in "We take k=2", "silhouette is highest at k=2", "The verdict is weak":
        assert claim in output
    assert standardised > 510
    pictures = {path.stem for path in tmp_path.glob("*.png")}
    kinds = "elbow-raw", "elbow-standardised", "projected", "clusters"
    assert pictures == {"passes", *(f"cancer-{kind}" for kind in kinds)}
    for figure in map(plt.figure, plt.get_fignums()):
        assert sum(ax.get_legend() is not None for ax in figure.axes) == 1


def test_customer_segments(run, tmp_path):
    assert "Clear elbow at k=5" in run("customer_segments.py")
    assert (tmp_path / "customer-segments.png").exists()


def test_photo_colors(run, tmp_path):
    assert float(re.search(r"RMS error ([\d.]+)", run("photo_colors.py"))[1]) < 11
    redrawn = np.hsplit(plt.imread(tmp_path / "photo-16-colors.png"), 2)[1]
    assert len(np.unique(redrawn.reshape(-1, 4), axis=0)) == 16


def test_word_embeddings(run, tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    topics = np.arange(150) % 3
    lengths = np.random.default_rng(0).lognormal(size=(150, 1))
    table = (np.eye(3, 8)[topics] + mixture(150, 8, 1) / 50) * lengths
    save_file({"embeddings.word_embeddings.weight": table}, tmp_path / "model.safetensors")
    (tmp_path / "vocab.txt").write_text("north\nsouth\nwest\n" * 50)
    clusters = run("word_embeddings.py").splitlines()[1:]
    assert sorted(sorted(set(line.split())) for line in clusters) == [
        ["50:", word] for word in ("north", "south", "west")
    ]
