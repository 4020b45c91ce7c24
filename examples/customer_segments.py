"""Find segments in a DataFrame of customers, and describe each.

Usage: python examples/customer_segments.py [FOLDER FOR PICTURES]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from gpukmeans import describe_clusters, elbow, plot_clusters, silhouette_score

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "results")
folder.mkdir(parents=True, exist_ok=True)

# Generated customers; put `pd.read_csv(...)` here for your own.
rng = np.random.default_rng(0)
typical = np.array([[32e3, 6, 25], [35e3, 38, 20], [60e3, 22, 55], [95e3, 7, 110], [92e3, 40, 80]])
kinds = rng.integers(len(typical), size=2000)
values = typical[kinds] + rng.normal(size=(2000, 3)) * [6e3, 2, 5]
customers = pd.DataFrame(values, columns=["income ($)", "visits a year", "basket ($)"])
is_online = rng.random(2000) < np.array([0.2, 0.1, 0.4, 0.9, 0.3])[kinds]
customers["channel"] = np.where(is_online, "online", "shop")

# In its own units, income would drown the other columns.
numbers = customers.select_dtypes("number")
standardised = (numbers - numbers.mean()) / numbers.std()
result = elbow(standardised, range(1, 13))
print(result)

segments = result.model().labels_
profiles = describe_clusters(customers, segments)
print(profiles.round(2).to_string())
print(f"Silhouette: {silhouette_score(standardised, segments):.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
result.plot(left)
plot_clusters(customers, segments, profiles, x="income ($)", y="visits a year", ax=right)
figure.savefig(folder / "customer-segments.png")
