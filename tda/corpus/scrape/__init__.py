"""Download web pages and extract their articles."""
