"""The commands of `tda study`."""
