"""The files that the benchmarks read."""
