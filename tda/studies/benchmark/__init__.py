"""Benchmarks of tda against the libraries that it replaces, as ratios within one run."""
