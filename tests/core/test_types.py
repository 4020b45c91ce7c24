"""The array types and the interfaces let mypy catch mistakes between the layers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PRELUDE = """
import numpy as np
from gpukmeans.algorithms.lloyd import Tolerance, lloyd
from gpukmeans.algorithms.seeding import random_rows
from gpukmeans.core.interfaces import Assignment, Engine, Seeder
from gpukmeans.core.types import Floats, Indices, Labels, Matrix
from gpukmeans.engines.array.engine import ArrayEngine
from gpukmeans.inputs.data import Data

engine: Engine
assignment: Assignment
seeder: Seeder
data: Data
centers: Matrix
labels: Labels
indices: Indices
uniforms: Floats
weights: Floats
rng: np.random.RandomState
"""

RIGHT_AND_WRONG = [
    ("engine.inertia(centers, labels)", "engine.inertia(labels, centers)"),
    ("engine.potentials(centers)", "engine.potentials(labels)"),
    ("engine.count_changes(labels, labels)", "engine.count_changes(labels, indices)"),
    ("engine.nearest(centers)", "engine.closest(centers)"),
    ("engine.nearest(engine.take(indices))", "engine.nearest(indices)"),
    ("engine.take(engine.data.draw(uniforms))", "engine.take(engine.nearest(centers))"),
    ("engine.data.draw(uniforms, indices)", "engine.data.draw(indices, uniforms)"),
    ("engine.subset(indices, weights)", "engine.subset(weights, indices)"),
    ("engine.over(centers, weights)", "engine.over(weights, centers)"),
    ("engine.draw_by_distance(centers, uniforms)", "engine.draw_by_distance(uniforms, centers)"),
    ("labels, _ = engine.label(centers)", "labels = engine.label(centers)"),
    ("engine.data.n_rows", "engine.n_rows"),
    ("engine.seeder(indices)", "engine.seeder(centers)"),
    ("seeder.choose_next(indices, 1, centers)", "seeder.choose_next(indices, 1, uniforms)"),
    ("assignment.step(centers).means", "engine.step(centers).means"),
    ("assignment.step(centers, max_passes=3)", "assignment.step(centers, 3)"),
    ("centers = assignment.step(centers).means", "centers = assignment.step(centers)"),
    ("assignment.means_if_moved(indices, indices)", "assignment.means_if_moved(indices, labels)"),
    ("lloyd(assignment, centers, 9, Tolerance(0))", "lloyd(engine, centers, 9, Tolerance(0))"),
    ("lloyd(assignment, centers, 9, Tolerance(0))", "lloyd(assignment, centers, 9, 1e-4)"),
    ("random_rows(engine, 3, rng)", "random_rows(engine.data, 3, rng)"),
    ("random_rows(engine, 3, rng)", "random_rows(engine, 3, np.random.default_rng())"),
    ("ArrayEngine(centers, weights)", "ArrayEngine(weights, centers)"),
    ("ArrayEngine(centers)", "ArrayEngine(data)"),
]


def test_mypy_rejects_each_mistake_and_no_right_call(tmp_path):
    pytest.importorskip("mypy")
    lines = PRELUDE.splitlines() + [call for pair in RIGHT_AND_WRONG for call in pair]
    (snippet := tmp_path / "planted.py").write_text("\n".join(lines))
    done = subprocess.run(
        [sys.executable, "-m", "mypy", snippet], cwd=ROOT, capture_output=True, text=True
    )
    numbers = sorted(set(map(int, re.findall(r"planted\.py:(\d+): error", done.stdout))))
    rejected = [lines[number - 1] for number in numbers]
    assert rejected == [wrong for _, wrong in RIGHT_AND_WRONG], done.stdout + done.stderr
