"""Storage backends, input listing, file readers and output shards."""
