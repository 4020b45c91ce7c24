"""From a table to its clusters: watch k-means work, choose k, and say what the clusters are.

Usage: python examples/tutorial.py [FOLDER FOR PICTURES]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer, make_blobs

from gpukmeans import (
    KMeans,
    describe_clusters,
    elbow,
    match_labels,
    plot_clusters,
    silhouette_samples,
)

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "results")
folder.mkdir(parents=True, exist_ok=True)

print("1. Three clusters in 100 points, from three random rows, until no label changes")
points, _ = make_blobs(100, centers=4, random_state=0)
start = np.random.default_rng(1).choice(points, 3, replace=False)
steps = list(KMeans(3, init=start, tol=0).iter_fit(points))
n_rows = len(steps) // 4 + 1
figure = plt.figure(figsize=(13, 3.2 * n_rows), layout="constrained")
ax = figure.add_subplot(n_rows, 4, 1, title="start: three random rows")
plot_clusters(points, ["no cluster yet"] * len(points), start, legend=False, ax=ax)
ax.collections[0].set_color("silver")
for step in steps:
    print(f"pass {step.iteration}: {step.n_changed:3} labels changed, inertia {step.inertia:.1f}")
    ax = figure.add_subplot(n_rows, 4, step.iteration + 1)
    plot_clusters(points, step.labels, step.centers, legend=step is steps[-1], ax=ax)
    ax.set_title(f"pass {step.iteration}: {step.n_changed} labels changed")
for ax in figure.axes:
    ax.set(xlabel="", ylabel="", xticks=[], yticks=[])
figure.savefig(folder / "passes.png")

# The Wisconsin breast-cancer table, by Wolberg, Street and Mangasarian (CC BY 4.0).
cancer = load_breast_cancer(as_frame=True)
raw, diagnosis = cancer.data, cancer.target_names[cancer.target]
standardised = (raw - raw.mean()) / raw.std()

print("\n2. How many kinds of tumour do 30 measurements of cell nuclei show?")
results = {"raw": elbow(raw), "standardised": elbow(standardised)}
for name, result in results.items():
    print(f"\nThe {name} table\n{result}")
    ax = result.plot()
    ax.set_title(f"breast cancer, {name}")
    ax.figure.savefig(folder / f"cancer-elbow-{name}.png")

result = results["standardised"]
falls = 1 - result.inertias[1:] / result.inertias[:-1]
most_distinct = result.ks[np.nanargmax(result.silhouettes)]
print(
    f"\nWe take k={result.k}, from the standardised table: in the raw one the areas, which run to\n"
    f"thousands, drown the other columns. A second cluster lowers the inertia by {falls[0]:.0%},\n"
    f"a third by only {falls[1]:.0%}, and the silhouette is highest at k={most_distinct}.\n"
    f"The verdict is {result.verdict}: the groups shade into each other (see cancer-projected.png)."
)

print("\n3. What the clusters are like, in the table's own units")
model = result.model()
profiles = describe_clusters(raw, model.labels_)
print(profiles[["size", "share", "mean radius", "set_apart_by"]].round(2).to_string())
n_between = np.count_nonzero(silhouette_samples(standardised, model.labels_) < 0)
print(f"{n_between} rows have a negative silhouette: they lie nearer the other cluster's rows.")
ax = plot_clusters(standardised, model.labels_, model.cluster_centers_)
ax.set_title("breast cancer: all 30 standardised columns")
ax.figure.savefig(folder / "cancer-projected.png")

print("\n4. Against the diagnosis, which k-means never saw")
labelings = {"diagnosis": diagnosis}
for name, result in results.items():
    guesses = labelings[f"cluster, {name}"] = match_labels(diagnosis, result.model(2).labels_)
    n_right = np.count_nonzero(guesses == diagnosis)
    print(f"Accuracy at k=2: {n_right}/{len(raw)} = {n_right / len(raw):.1%}, {name}")
figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), sharey=True, layout="constrained")
for (name, labels), ax in zip(labelings.items(), axes, strict=True):
    is_last = ax is axes[-1]
    plot_clusters(raw, labels, x="worst concave points", y="worst perimeter", legend=is_last, ax=ax)
    ax.set_title(f"by {name}")
    ax.label_outer()
figure.savefig(folder / "cancer-clusters.png")
print(f"\nPictures are in {folder}/")
