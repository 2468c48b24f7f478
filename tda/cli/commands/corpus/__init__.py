"""The commands of `tda corpus`."""
