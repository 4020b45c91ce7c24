import numpy as np
import pytest

from gpukmeans import __version__, show_config
from tests.support.backends import interpreted_gpu, strict_gpu


@pytest.mark.usefixtures("without_cupy")
def test_without_a_gpu_it_gives_versions_and_the_reason(capsys):
    show_config()
    text = capsys.readouterr().out
    assert f"gpukmeans {__version__}" in text
    assert f"numpy {np.__version__}" in text
    assert "device: cpu (no usable GPU: ModuleNotFoundError" in text
    assert "engine: cpu" in text


def test_with_a_gpu_it_names_the_card_and_checks_the_kernels(capsys):
    with interpreted_gpu() as (_, interpreter):
        show_config()
    text = capsys.readouterr().out
    assert "device: cuda:0 (Strict GPU, sm_90, driver for CUDA 12.8)" in text
    assert "engine: cuda" in text
    assert interpreter.launches["screen_groups"] > 0


def test_it_says_why_the_cuda_engine_cannot_run(capsys):
    with strict_gpu() as cupy:
        cupy.machine.compute_capability = "70"
        show_config()
    assert "engine: array (the cuda engine can't run: its kernels need" in capsys.readouterr().out
