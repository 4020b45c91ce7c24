"""Each backend's patches lead to the engine that it is named for."""

import pytest

from gpukmeans.inputs.read import read_data
from gpukmeans.placement.job import Job
from gpukmeans.placement.run import run
from tests.support.backends import BACKENDS
from tests.support.reference import mixture

X = mixture(50, 2, 3)


def test_the_parameters_choose_the_engine(backend):
    job = Job(read_data(X), 3, 30, **backend.params, is_training=True)
    assert run(job, lambda engine, _: type(engine)) is backend.engine_type


@pytest.mark.parametrize(("name", "way"), [("cpu", "Direct"), ("quantized", "Quantized")])
def test_the_cpu_engine_goes_both_ways_on_short_rows(name, way):
    with next(param.values[0] for param in BACKENDS if param.id == name)() as backend:
        engine = backend.engine(X)
        for state in engine.assignment(X[:3]), engine.seeder_at(X[:1]):
            assert type(state).__name__.startswith(way)
