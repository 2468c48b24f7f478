"""Readers of Parquet and Arrow files."""
