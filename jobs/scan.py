"""Scan new and changed rows as a Ray job, with the options of `tda scan`."""

from tda.cli.commands.scan import scan

if __name__ == "__main__":
    scan()
