"""Extract features as a Ray job, with the options of `tda extract`."""

from tda.cli.commands.scan import extract

if __name__ == "__main__":
    extract()
