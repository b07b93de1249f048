"""Timings of sparsegnn beside its peers. Run `python -m benchmarks --help`."""
