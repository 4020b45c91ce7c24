import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NEEDS_A_GPU_OR_A_CLUSTER = re.compile(r"import cupy|Client\(|\.merge\(")


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_code_runs_and_finds_the_seven_blobs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if not NEEDS_A_GPU_OR_A_CLUSTER.search(block):
            exec(block, names)
    plt.close("all")
    assert (names["result"].k, names["result"].is_clear) == (7, True)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in _anchors(target)
    for path in re.findall(r"`(\w+/[\w/]*(?:\.py|/))`", text):
        assert (ROOT / path).exists() or (ROOT / "gpukmeans" / path).exists(), path
