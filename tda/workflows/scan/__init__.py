"""Score a corpus with a detector, and read the stored scores."""
