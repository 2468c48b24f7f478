"""How the detectors that ship with tda are built and measured."""
