"""Resolve paths, directories and globs to the files that a run reads."""
