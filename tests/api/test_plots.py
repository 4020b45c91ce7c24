import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

from gpukmeans import describe_clusters, elbow, plot_clusters
from gpukmeans.api.plots import plot_elbow
from tests.support.blobs import class_means, grid_blobs

X, CLASSES = grid_blobs(3)


def _polars_frame(*args, **options):
    return pytest.importorskip("polars").DataFrame(*args, **options)


@pytest.fixture
def ax():
    return Figure().subplots()


def drawn(ax):
    return [np.asarray(collection.get_offsets()) for collection in ax.collections]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_each_cluster_and_the_centres_are_drawn(array_backend, ax):
    centers = class_means(X, CLASSES)
    assert plot_clusters(*map(array_backend.put, (X, CLASSES, centers)), x=1, y=0, ax=ax) is ax
    expected = [X[name == CLASSES] for name in range(3)] + [centers]
    for points, rows in zip(drawn(ax), expected, strict=True):
        np.testing.assert_array_equal(points, rows[:, ::-1])
    assert legend(ax) == ["0", "1", "2", "centres"]
    assert len({tuple(collection.get_facecolor()[0]) for collection in ax.collections}) == 4


@pytest.mark.parametrize("frame", [pd.DataFrame, _polars_frame])
def test_columns_by_name_beside_text(frame, ax):
    table = frame({"kind": np.array(list("abc"))[CLASSES], "u": X[:, 0], "v": X[:, 1]})
    plot_clusters(table, table["kind"], frame({"v": [7.0], "u": [8.0]}), x="v", y="u", ax=ax)
    np.testing.assert_array_equal(drawn(ax)[0], X[CLASSES == 0, ::-1])
    assert drawn(ax)[-1].tolist() == [[7, 8]]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("v", "u")
    assert legend(ax) == ["a", "b", "c", "centres"]
    with pytest.raises(ValueError, match="'kind' of X doesn't hold numbers"):
        plot_clusters(table, CLASSES, y="v", ax=ax)


@pytest.mark.parametrize("frame", [pd.DataFrame, _polars_frame])
def test_text_empty_columns_and_the_labels_are_skipped(frame, ax):
    cells = {"kind": np.array(list("abc"))[CLASSES], "u": X[:, 0], "segment": CLASSES}
    table = frame(cells | {"empty": np.full(len(X), np.nan), "v": X[:, 1]})
    plot_clusters(table, table["segment"], describe_clusters(table, CLASSES), legend=False, ax=ax)
    np.testing.assert_array_equal(drawn(ax)[0], X[CLASSES == 0])
    np.testing.assert_allclose(drawn(ax)[-1], class_means(X, CLASSES))
    assert ax.get_legend() is None


def test_one_column_is_piled_up_where_it_is_dense(ax):
    values = np.r_[np.linspace(0, 1, 200), np.linspace(8, 9, 20), np.nan]
    plot_clusters(values[:, None], ["b"] * 200 + ["a"] * 21, [[0.5], [8.5]], ax=ax)
    few, many, centers = drawn(ax)
    np.testing.assert_array_equal(many[:, 0], values[:200])
    assert many[:, 1].max() > 5 * np.nanmax(few[:, 1])
    assert centers.tolist() == [[0.5, 0], [8.5, 0]]


def _in_a_tilted_plane(rows):
    return rows @ np.linalg.qr(np.random.default_rng(0).normal(size=(5, 2)))[0].T


def _assert_distances_are_kept(ax):
    expected = np.vstack([X[CLASSES.argsort(stable=True)], class_means(X, CLASSES)])
    np.testing.assert_allclose(pdist(np.vstack(drawn(ax))), pdist(expected), atol=1e-5)


def test_more_columns_are_projected_with_their_centres(array_backend, ax):
    rows = _in_a_tilted_plane(X) + 1e9
    plot_clusters(*map(array_backend.put, (rows, CLASSES, class_means(rows, CLASSES))), ax=ax)
    _assert_distances_are_kept(ax)
    variances = np.linalg.eigvalsh(np.cov(X.T))
    share = variances[1] / variances.sum()
    assert ax.get_xlabel() == f"principal axis 1 ({share:.0%} of the variance)"


def test_sparse_rows_are_projected(sparse_backend, ax):
    rows = _in_a_tilted_plane(X)
    plot_clusters(sparse_backend.matrix(rows), CLASSES, class_means(rows, CLASSES), ax=ax)
    _assert_distances_are_kept(ax)


def test_a_projection_keeps_rows_with_gaps(ax):
    rows = _in_a_tilted_plane(X)
    rows[:4, 2] = np.nan
    plot_clusters(rows, CLASSES, ax=ax)
    assert np.isfinite(np.vstack(drawn(ax))).all(axis=1).sum() == len(X)


def test_a_frame_with_numbered_columns_and_its_own_index(ax):
    plot_clusters(pd.DataFrame(X, index=np.arange(len(X))[::-1]), CLASSES, ax=ax)
    np.testing.assert_array_equal(drawn(ax)[0], X[CLASSES == 0])


def test_names_stay_text(ax):
    names = np.array(["$5 to $10", r"$\nonsense$", "_hidden"])
    plot_clusters(pd.DataFrame(X, columns=[r"$\a$", "k$ or $_"]), names[CLASSES], ax=ax)
    ax.figure.savefig(io.BytesIO())  # mathtext would fail here
    assert legend(ax) == names.tolist()


@pytest.mark.parametrize("dtype", [int, object])
def test_many_rows_are_thinned_without_losing_a_cluster(dtype, ax):
    rows = np.random.default_rng(0).normal(size=(600_000, 2))
    labels = np.zeros(len(rows), dtype)
    labels[[5, 123_456, -1]] = 1, 2, 3
    plot_clusters(rows, labels, ax=ax)
    assert len(drawn(ax)[0]) <= 50_000
    np.testing.assert_array_equal(np.vstack(drawn(ax)[1:]), rows[[5, 123_456, -1]])


def test_many_clusters_keep_the_legend_short(ax):
    plot_clusters(X, np.arange(len(X)), ax=ax)
    assert sum(map(len, drawn(ax))) == len(X)
    assert legend(ax)[-2:] == ["15", "164 more"]


@pytest.mark.parametrize(
    ("args", "params", "message"),
    [
        ((X, CLASSES[1:]), {}, "each of 180 rows"),
        ((X[:, :1], CLASSES), {"x": 0}, "y=1 is not among the 1 columns"),
        ((pd.DataFrame({"kind": ["a"]}), [0]), {}, "no column of numbers"),
        ((np.eye(2, 3), [0, 1]), {}, "too few rows to project"),
        ((X[:, 0], CLASSES), {}, "2D array"),
        ((X, CLASSES), {"x": "age"}, "which have no names"),
        ((pd.DataFrame(X, columns=["u", "v"]), CLASSES), {"x": "age"}, r"named \['u', 'v'\]"),
        ((X, CLASSES, np.eye(3)), {}, "centers has 3 columns, but X has 2"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(args, params, message):
    open_figures = plt.get_fignums()
    with pytest.raises(ValueError, match=message):
        plot_clusters(*args, **params)
    assert plt.get_fignums() == open_figures


def test_the_elbow_is_drawn_with_its_suggestion(ax):
    result = elbow(X)
    assert result.plot(ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [result.ks, result.inertias])
    assert ax.lines[2].get_xydata().tolist() == [[3, result.inertias[2]]]
    assert legend(ax)[0] == "clear elbow at k = 3"


def test_runners_up_are_marked(ax):
    plot_elbow(np.arange(2, 7), np.array([9.0, 5, 3, 2, 1]), 3, "weak", ax, runners_up=(5, 2))
    assert ax.lines[-1].get_xydata().tolist() == [[2, 9], [5, 2]]
    assert legend(ax) == ["weak signs of clusters at k = 3", "runners-up: k = 5, 2"]


@pytest.mark.parametrize("dtype", [object, "category", "Sparse[float64]", "Float32"])
def test_columns_that_fit_accepts_are_drawn(dtype):
    table = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    centers = pd.DataFrame([[1.5, 3.5]])
    ax = plot_clusters(table.astype(dtype), [0, 0], centers, ax=Figure().subplots())
    drawn = [line.get_xydata().tolist() for line in ax.lines]
    drawn += [points.get_offsets().tolist() for points in ax.collections]
    assert [[1, 3], [2, 4]] in drawn
    assert [[1.5, 3.5]] in drawn
