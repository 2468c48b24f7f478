"""Filter a scanned corpus and export its scores."""
