"""Labelled rows, features and texts in the forms that training reads."""
