"""Readers of CSV, TSV and XLSX files."""
