"""Aggregate a scan's shards and run summaries, and render its HTML report."""
