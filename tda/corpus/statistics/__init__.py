"""Compute the counts, keywords and shortcuts of a labelled corpus."""
