"""Evaluate a detector as a Ray job, with the options of `tda evaluate`."""

from tda.cli.commands.train import evaluate

if __name__ == "__main__":
    evaluate()
