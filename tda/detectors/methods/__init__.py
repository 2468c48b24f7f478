"""The training methods, each with its detector class and its fitting code."""
