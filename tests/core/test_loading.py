"""Signals, forks, exit and a missing compiler, above all while libraries load."""

import os
import subprocess
import sys
from types import ModuleType

import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans
from tests.support.reference import mixture

posix = pytest.mark.skipif(sys.platform == "win32", reason="signals and forks")

PRELUDE = """
import os, signal, sys, threading, time, types
import numpy as np
from gpukmeans import KMeans, silhouette_score
from gpukmeans.core.devices import findings
from gpukmeans.placement import cpu, gpu, waits

def on_import(module, act):
    def find_spec(name, *_):
        if name == module and pending:
            pending.pop()()
            time.sleep(0.2)
    pending = [act]
    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))

def load_engine():
    assert cpu.load_compiled("gpukmeans.engines.cpu.engine", "compiled")

def run_kernel():
    from gpukmeans.engines.jit.slots import watch
    from gpukmeans.engines.jit.thread_pool import _Slots
    watch.generic._cache.load_overload = lambda *_: None  # compiled, whatever is on disk
    _Slots(1)

def interrupt(load, module, error=KeyboardInterrupt):
    def handle(*_):
        raise error
    signal.signal(signal.SIGINT, handle)
    on_import(module, lambda: os.kill(os.getpid(), signal.SIGINT))
    try:
        load()
    except error:
        return
    raise AssertionError("the signal was lost")

def fork_beside(work, has_begun):
    thread = threading.Thread(target=work)
    thread.start()
    assert has_begun.wait(100)
    if not os.fork():
        signal.alarm(100)
        work()
        os._exit(0)
    assert os.wait()[1] == 0
    thread.join()
"""


def run(program, **environment):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PRELUDE + program]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@posix
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "TimeoutError"])
def test_a_signal_while_numba_loads_or_compiles_does_no_harm(error):
    run(f"""
interrupt(load_engine, "numba.core.dispatcher", {error})
load_engine()
interrupt(run_kernel, "numba.np.linalg", {error})
run_kernel()
""")


@posix
def test_a_signal_while_cupy_or_triton_loads_does_no_harm():
    pytest.importorskip("cupy"), pytest.importorskip("triton")
    run("""
interrupt(lambda: gpu.find_problem(0), "cupy.linalg")
assert not findings.gpus
gpu.find_problem(0)
import cupy
cupy.cuda.Device = lambda _: types.SimpleNamespace(compute_capability="90")
interrupt(lambda: gpu._find_kernel_problem(0), "triton.language.standard")
assert gpu._find_kernel_problem(0) is None
import triton
assert cupy._core and triton.runtime.jit and triton.backends.compiler
""")


@posix
def test_a_fork_beside_an_import_a_compilation_or_a_job():
    run("""
for work, module in (load_engine, "numba.core.dispatcher"), (run_kernel, "numba.np.linalg"):
    on_import(module, (has_begun := threading.Event()).set)
    fork_beside(work, has_begun)

from gpukmeans.api import metrics
from gpukmeans.engines.array.engine import ArrayEngine

def linger(*_):
    has_begun.set()
    time.sleep(0.2)
    return 0

ArrayEngine.pilot.func = metrics.silhouettes = linger
X = np.arange(3000.0)[:, None]
for work in lambda: ArrayEngine(X).pilot, lambda: silhouette_score(X, X[:, 0] % 2):
    fork_beside(work, has_begun := threading.Event())
""")


def test_a_first_load_and_a_threaded_score_at_exit():
    printed = run("""
import atexit
X = np.arange(3000.0)[:, None] % 2
atexit.register(lambda: print(load_engine(), run_kernel(), silhouette_score(X, X[:, 0])))
""")
    assert printed == "None None 1.0\n"


def test_streaming_to_a_card_at_exit():
    pytest.importorskip("cupy")
    printed = run("""
import atexit
from gpukmeans.core.transfer import stream_to_gpu
from tests.support.backends import strict_gpu
(card := strict_gpu()).__enter__()
parts = np.arange(3.0).reshape(3, 1, 1)
atexit.register(lambda: print([part.get().item() for part in stream_to_gpu(parts)]))
""")
    assert printed == "[0.0, 1.0, 2.0]\n"


@pytest.mark.parametrize("name", ["cupy", "cupyx.scipy.sparse", "cudf"])
def test_host_data_beside_a_half_imported_library(monkeypatch, name):
    model = KMeans(2, random_state=0).fit(X := mixture(50, 16, 20))
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert_array_equal(model.predict(X), model.labels_)


def test_disabled_jit_quietly_gives_the_array_engine():
    program = """
waits.DENSE_KERNELS.to_compile = 0
print(KMeans(20, max_iter=1).fit(np.arange(10**5)[:, None]).engine_, cpu.problem)
"""
    assert run(program, NUMBA_DISABLE_JIT="1").startswith("array ImportError: NUMBA_DISABLE_JIT")
