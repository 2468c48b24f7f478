"""Extract the features of each window of a corpus."""
