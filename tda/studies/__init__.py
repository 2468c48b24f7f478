"""Experiments, benchmarks and the demo."""
