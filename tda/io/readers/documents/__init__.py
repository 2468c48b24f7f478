"""Readers of text, HTML, WARC, PDF and DOCX files."""
