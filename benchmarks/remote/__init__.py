"""Benchmarks that read from an emulated bucket."""
