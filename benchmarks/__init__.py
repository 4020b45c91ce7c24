"""Benchmarks of gpukmeans against its peers. Run `python -m benchmarks --help`."""
