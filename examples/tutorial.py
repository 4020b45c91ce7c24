"""From a table to its clusters: watch k-means work, choose k, and compare with known classes.

Usage: python examples/tutorial.py [FOLDER FOR PICTURES]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.preprocessing import scale

from gpukmeans import KMeans, elbow, match_labels, plot_clusters

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "results")
folder.mkdir(parents=True, exist_ok=True)

print("100 points in 4 blobs, from three random rows, until no label changes")
points, _ = make_blobs(100, centers=4, random_state=0)
model = KMeans(3, init="random", n_init=1, tol=0, random_state=2)
steps = list(model.iter_fit(points))
figure = plt.figure(figsize=(13, 3.2 * ((len(steps) + 2) // 3)), layout="constrained")
for step in steps:
    print(f"pass {step.iteration}: {step.n_changed:3} labels changed, inertia {step.inertia:.1f}")
    ax = figure.add_subplot((len(steps) + 2) // 3, 3, step.iteration)
    plot_clusters(points, step.labels, step.centers, ax=ax)
    ax.set_title(f"pass {step.iteration}: {step.n_changed} labels changed")
figure.savefig(folder / "passes.png")

# The Wisconsin breast-cancer table, by Wolberg, Street and Mangasarian (CC BY 4.0).
cancer = load_breast_cancer()
diagnosis = cancer.target_names[cancer.target]
# Unscaled, the columns with the largest values (the areas) decide nearly everything.
tables = {"raw": cancer.data, "standardised": scale(cancer.data)}
figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
labelings = {"diagnosis": diagnosis}
for (name, table), ax in zip(tables.items(), axes, strict=True):
    result = elbow(table)
    result.plot(ax).set_title(f"breast cancer, {name}")
    print(f"\nBreast cancer, {name}\n{result}")

    guesses = match_labels(diagnosis, KMeans(2, random_state=0).fit_predict(table))
    n_right = np.count_nonzero(guesses == diagnosis)
    print(f"Accuracy at k=2: {n_right}/{len(table)} = {n_right / len(table):.1%}")
    labelings[f"cluster, {name}"] = guesses
figure.savefig(folder / "cancer-elbows.png")

x, y = map(list(cancer.feature_names).index, ["worst concave points", "worst perimeter"])
figure, axes = plt.subplots(1, 3, figsize=(16, 4.2), layout="constrained")
for (name, labels), ax in zip(labelings.items(), axes, strict=True):
    plot_clusters(cancer.data, labels, x=x, y=y, ax=ax)
    ax.set(title=f"by {name}", xlabel="concave points_worst", ylabel="perimeter_worst")
figure.savefig(folder / "cancer-clusters.png")
print(f"\nPictures are in {folder}/")
