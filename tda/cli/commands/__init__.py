"""The commands of `tda`: each parses its options and calls a workflow."""
