"""Build labelled corpora: scrape, clean, generate and check texts."""
