"""Detectors, which map feature columns to scores and verdicts, and their training, calibration and serialization."""
