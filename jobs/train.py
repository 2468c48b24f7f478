"""Train a detector as a Ray job, with the options of `tda train`."""

from tda.cli.commands.train import train

if __name__ == "__main__":
    train()
