import json
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.spatial.distance import cdist

from benchmarks import exact, gpu_check, report, timing, workloads
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import Fit, lloyd_job
from benchmarks.races import race_lloyd, race_new_seeds
from benchmarks.suite import Entry, Figure, Options, Race
from benchmarks.suites import large_k
from benchmarks.timing import race

TINY = ["core", "-w", "mixture:400x5:k=6", "-c", "cpu-array", "sklearn", "-r", "1"]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_judge_counts_planted_wrong_labels(offset):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3)) + offset
    centers, weights = X[:300], rng.random(len(X))
    distances = cdist(X, centers, "sqeuclidean")
    labels = distances.argmin(axis=1)
    assert exact.judge(X, centers, labels)["wrong"] == 0
    assert exact.potential(X, centers) == pytest.approx(distances.min(axis=1).sum())

    planted = [0, 1000, 1999]
    labels[planted] = distances[planted].argsort(axis=1)[:, 1]
    inertia = weights @ distances[np.arange(len(X)), labels]
    assert exact.judge(X, centers, labels, weights) == {
        "inertia": pytest.approx(inertia),
        "wrong": 3 / 2000,
    }


def test_sparse_rows_are_judged_as_dense_ones_are():
    X = np.array([[0.0, 1], [0, 2], [5, 0], [7, 0]])
    found = exact.judge(csr_matrix(X), X[[0, 2]], [0, 0, 1, 0])
    assert found == {"inertia": 1 + 50, "wrong": 1 / 4}


def test_judge_tells_a_tie_from_the_smallest_miss():
    centers = np.array([[0.0], [2.0]])
    X = np.array([[1.0], [1.0], [np.nextafter(1, 2)], [np.nextafter(1, 2)]])
    assert exact.judge(X, centers, [0, 1, 0, 1])["wrong"] == 1 / 4


@pytest.mark.parametrize(
    "text", ["pixels:900x3:k=40", "patches:300x48:k=9", "noise:50x2:k=50", "tf-idf:60x500:k=5"]
)
def test_a_workload_has_its_shape_and_distinct_starting_centers(text):
    (workload,) = workloads.parse(text)
    X = workload.rows()
    assert (X.shape, X.dtype) == ((workload.n, workload.d), np.float32)
    assert len(np.unique(workloads.starting_centers(X, workload.k), axis=0)) == workload.k


def test_the_ratio_is_to_the_fastest_exact_peer_and_names_those_that_ran():
    entries = {
        "cpu": Entry("ours", [1.0, 2.0, 9.0], {"inertia": 1}),
        "slow": Entry("peer", [8.0]),
        "fast": Entry("peer", [6.0]),
        "broken": Entry("peer", error="no"),
        "rough": Entry("approximate", [0.1], {"inertia": 4}),
    }
    results = report.Results()
    results.add("suite", [], Race("first", entries, n_cores=2))
    second = entries | {"cpu": Entry("ours", [0.5], {"inertia": 4})}
    results.add("suite", [], Race("second", second, n_cores=2))
    results.add("suite", [], Figure("wait", 11.0, "s", at_most=10))
    text = " ".join(report.markdown(results).split())
    assert "3.00× fast" in text
    assert "of slow, fast: geometric mean 6.00×, minimum 3.00× (rows: 2, CPU cores: 2)" in text
    assert "| rough (approximate) | 2 | 0.10× | 2.0000× |" in text
    assert "≤ 10 s, missed" in text


def test_a_failing_contender_does_not_end_the_race():
    names = ["sklearn", "cpu"]
    entries = race("race", names, Options(repeats=2), lambda one: 1 / one.is_ours).entries
    assert "ZeroDivisionError" in entries["sklearn"].error
    assert len(entries["cpu"].runs) == 2


def test_peers_get_no_more_iterations_than_we_need(monkeypatch):
    given = []
    peer = CONTENDERS["sklearn"]
    spy = peer._replace(adapter=lambda job: given.append(job.params["max_iter"]) or peer.fit(job))
    monkeypatch.setitem(CONTENDERS, "sklearn", spy)
    job = lloyd_job(np.array([[0.0], [1.0], [10.0], [11.0]]), 2)
    result = race_lloyd("race", ["cpu-array", "sklearn"], Options(repeats=1), job)
    assert max(given) == result.entries["cpu-array"].quality["iterations"] < 30


def test_each_contender_gets_the_same_seeds():
    def one_center(contender, rows, seed):
        return np.array([[seed]])

    X = np.zeros((1, 1))
    result = race_new_seeds("race", ["cpu", "sklearn"], Options(repeats=2), one_center, X, X)
    assert [entry.quality["inertia"] for entry in result.entries.values()] == [0.5, 0.5]


def test_a_tiny_run_writes_its_table_json_and_chart(tmp_path, capsys):
    assert main([*TINY, "-o", str(tmp_path / "run")]) == 0
    table = (tmp_path / "run.md").read_text("utf-8")
    assert "| mixture 400 × 5, k=6 |" in table
    assert table in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    saved = json.loads((tmp_path / "run.json").read_text("utf-8"))
    assert saved["machines"][0]["versions"]["numpy"] == np.__version__
    (row,) = saved["sections"]["core"]["rows"].values()
    ours, peer = (row["entries"][name]["quality"] for name in ("cpu-array", "sklearn"))
    assert ours == pytest.approx(peer, rel=1e-5)

    assert main(["--load", str(tmp_path / "run.json"), "-o", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again.md").read_text("utf-8") == table


def test_a_wrong_label_of_ours_fails_the_run(tmp_path, monkeypatch, capsys):
    ours = CONTENDERS["cpu-array"]
    faulty = ours._replace(adapter=lambda job: Fit(job.params["init"], lambda: [0] * len(job.X), 1))
    monkeypatch.setitem(CONTENDERS, "cpu-array", faulty)
    assert main([*TINY, "-c", "cpu-array", "-o", str(tmp_path / "run")]) == 1
    assert "cpu-array on mixture 400 × 5, k=6: wrong labels" in capsys.readouterr().err


def test_labelled_sets_come_from_a_folder(tmp_path, capsys):
    np.savez(tmp_path / "pairs.npz", X=[[0.0], [1.0], [10.0], [11.0]], y=[3, 3, 7, 7])
    assert main(["clusters.refinement", "--data", str(tmp_path), "-o", str(tmp_path / "run")]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert "| success, refine=True: pairs 4 × 1, k=2 | 100% |" in table
    assert "blobs-4 1,800" not in table


def test_a_workload_that_no_step_takes_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["sparse", "-w", "tiny"])
    assert "none of these suites takes dense data" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [
        ("print('1 passed')", 60, "passed"),
        ("print('1 skipped')", 60, "FAILED"),
        ("print('1 passed'); exit(1)", 60, "FAILED"),
        ("import time; time.sleep(60)", 0.1, "TIMED OUT"),
    ],
)
def test_gpu_check_goes_on_and_reports_each_outcome(tmp_path, capsys, code, seconds, outcome):
    checks = [
        gpu_check.Check("first", [sys.executable, "-c", code], seconds, "passed"),
        gpu_check.Check("last", [sys.executable, "-c", ""], 60),
    ]
    assert gpu_check.run_checks(checks, tmp_path) == (outcome != "passed")
    first, last = capsys.readouterr().out.splitlines()[-2:]
    assert outcome in first
    assert "passed" in last


def test_gpu_check_names_files_that_exist(request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    words = {word for check in gpu_check._checks() for word in check.command}
    files = [Path(word) for word in words if word.startswith("tests/")]
    assert files
    assert all(file.is_file() for file in files)


def test_the_trade_off_is_measured_and_drawn(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(large_k, "PANELS", [f"mixture:1500x3:k={k}" for k in (2, 3, 4, 5)])
    monkeypatch.setattr(large_k, "precompile", lambda device: None)
    monkeypatch.setattr(timing, "SHORTEST_SAMPLE", 0)
    assert main(["large_k.trade_off", "-c", "sklearn", "-r", "1"]) == 0
    assert "speed to MiniBatchKMeans's inertia" in capsys.readouterr().out
    assert large_k.PICTURE.exists()
