"""Kernels on disk, in folders that are full, damaged or read-only."""

import ast
import contextvars
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import gpukmeans
from gpukmeans.engines.jit import cache
from gpukmeans.engines.jit.files import NotCompiledError, may_compile, shared_sources

SOURCE = """
from gpukmeans.engines.jit.compiler import generic_kernel

@generic_kernel
def double(x):
    return 2 * x
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (path := tmp_path / "tiny.py").write_text(SOURCE)
    return path


def call(source, x=3):
    """As a new process would. Gives the result, and whether the kernel came from disk."""
    double = runpy.run_path(source, run_name=__name__)["double"]
    return double(x), bool(double.stats.cache_hits)


def files(source):
    return [path for path in source.parent.rglob("*") if path.is_file() and path != source]


def test_each_signature_and_source_has_its_own_code(source, monkeypatch):
    assert [call(source, x) for x in (3, 0.25) * 2] == [
        (6, False),
        (0.5, False),
        (6, True),
        (0.5, True),
    ]
    source.write_text(SOURCE.replace("2 *", "5 *"))
    assert call(source) == (15, False)
    monkeypatch.setattr(cache, "_DIGEST", "of a changed routine")
    assert call(source) == (15, False)


def test_where_compiling_is_barred_only_kernels_on_disk_run(source):
    call(source)
    barred = contextvars.copy_context()
    barred.run(may_compile.set, False)
    assert barred.run(call, source) == (6, True)
    with pytest.raises(NotCompiledError):
        barred.run(call, source, 0.25)


_PACKAGE = Path(gpukmeans.__file__).parent
_USED_BY_THE_HOST_ALONE = ["arrays", "loading", "pilot", "sums", "types"]


def _imported_files(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gpukmeans"):
            place = _PACKAGE.parent.joinpath(*node.module.split("."))
            modules = [place / name.name for name in node.names] if place.is_dir() else [place]
            yield from (module.with_suffix(".py") for module in modules)


def test_the_key_covers_every_file_that_kernels_use():
    compiling = {_PACKAGE / f"engines/jit/{name}.py" for name in ("codegen", "compiler")}
    imports = {path: set(_imported_files(path)) for path in _PACKAGE.rglob("*.py")}
    defining = [
        path
        for path, used in imports.items()
        if used & compiling and "\n@" in path.read_text("utf-8")
    ]
    assert _PACKAGE / "engines/sparse/kernels.py" in defining
    used = set().union(*map(imports.get, defining))
    used -= {_PACKAGE / f"core/{name}.py" for name in _USED_BY_THE_HOST_ALONE}
    assert not used - set(shared_sources())


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda code: code[:-100], lambda code: code.replace(b"double", b"treble", 1)],
    ids=["empty", "cut", "altered"],
)
def test_a_damaged_file_is_replaced(source, damage):
    call(source)
    [path] = files(source)
    path.write_bytes(damage(path.read_bytes()))
    assert [call(source), call(source)] == [(6, False), (6, True)]


def test_a_read_only_folder_is_read_and_news_goes_to_the_users(source, monkeypatch):
    call(source)
    touch = Path.touch

    def refuse(path):  # permissions wouldn't stop root
        if path.parent.name == "__pycache__":
            raise PermissionError
        touch(path)

    monkeypatch.setattr(Path, "touch", refuse)
    assert [call(source, x) for x in (3, 0.25, 0.25)] == [(6, True), (0.5, False), (0.5, True)]
    assert {path.parent.name for path in files(source)} == {"__pycache__", "gpukmeans"}


def test_numba_cache_dir_starts_afresh(source, monkeypatch):
    call(source)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(source.parent / "chosen"))
    assert [call(source), call(source)] == [(6, False), (6, True)]


def test_kernels_run_with_no_folder(source):
    for name in "__pycache__", "home":
        (source.parent / name).touch()
    assert [call(source), call(source)] == [(6, False)] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="sets a resource limit")
def test_a_full_disk_is_left_clean(source, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(source.parent))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))"
    source.write_text(f"{SOURCE}\n{limit}\nassert double(3) == 6")
    program = f"import runpy; runpy.run_path({str(source)!r})"
    subprocess.run([sys.executable, "-B", "-c", program], check=True)
    assert not files(source)
