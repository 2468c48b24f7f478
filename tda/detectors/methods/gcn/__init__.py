"""The graph convolutional network on a passage's tokens."""
