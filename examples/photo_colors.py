"""Redraw a photo in 16 colours.

Usage: python examples/photo_colors.py [FOLDER FOR PICTURES]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from gpukmeans import KMeans

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "results")
folder.mkdir(parents=True, exist_ok=True)

photo = load_sample_image("china.jpg")  # by danielbuechele, CC BY 2.0
pixels = photo.reshape(-1, 3)  # uint8, which is read as it is
model = KMeans(16, random_state=0).fit(pixels)
palette = model.cluster_centers_.round().astype(np.uint8)
redrawn = palette[model.labels_].reshape(photo.shape)

error = np.sqrt(model.inertia_ / pixels.size)
print(f"{len(pixels):,} pixels in {len(palette)} colours: RMS error {error:.1f} of 255")
plt.imsave(folder / "photo-16-colors.png", np.hstack([photo, redrawn]))
