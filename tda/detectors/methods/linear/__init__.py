"""Logistic regression on standardised features."""
