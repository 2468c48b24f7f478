"""Describe one text's verdict, and render the page that decomposes its score."""
