"""Extract, train and evaluate as a Ray job, with the options of `tda flow`."""

from tda.cli.commands.train import flow

if __name__ == "__main__":
    flow()
