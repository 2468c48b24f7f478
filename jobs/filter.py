"""Split a scan's inputs into kept and removed documents as a Ray job, with the options of `tda filter`."""

from tda.cli.commands.export import filter_

if __name__ == "__main__":
    filter_()
