"""Prepare labelled inputs and train a detector on them."""
