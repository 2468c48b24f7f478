"""The experiments of the paper on token graphs."""
