"""The neural models that read windows, and how their weights are loaded."""
