"""Commit shards to an output directory: its state file, recovery and run summaries."""
