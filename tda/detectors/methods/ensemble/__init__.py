"""The detectors of the `fast`, `default` and `thorough` recipes: several signals, fitted apart and then combined."""
