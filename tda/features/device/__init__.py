"""Torch code that processes attention maps on the encoder's device."""
