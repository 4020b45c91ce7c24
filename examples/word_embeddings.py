"""Group a language model's vocabulary by the cosine between its embeddings.

Usage: python examples/word_embeddings.py [FOLDER WITH model.safetensors AND vocab.txt]

Needs `pip install safetensors huggingface_hub`. Without a folder, it downloads
sentence-transformers/all-MiniLM-L6-v2 (90 MB, Apache 2.0).
"""

import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open

from gpukmeans import KMeans


def locate(name):
    if len(sys.argv) > 1:
        return Path(sys.argv[1], name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name))


tokens = np.array(locate("vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n"))
with safe_open(locate("model.safetensors"), "numpy") as weights:
    embeddings = weights.get_tensor("embeddings.word_embeddings.weight")
is_word = np.char.isalpha(tokens) & (np.char.str_len(tokens) > 3)
words, X = tokens[is_word], embeddings[is_word]  # of any length: cosine needs no normalising

model = KMeans(len(words) // 50, metric="cosine", random_state=0).fit(X)
gaps = model.transform(X).min(axis=1)  # 1 − cosine
print(f"{len(words):,} words in {model.n_clusters} clusters, mean cosine {1 - gaps.mean():.2f}")
for cluster in np.argsort(-np.bincount(model.labels_))[:: max(model.n_clusters // 12, 1)]:
    members = np.flatnonzero(model.labels_ == cluster)
    print(f"{len(members):4}:", *words[members[np.argsort(gaps[members])[:8]]])
