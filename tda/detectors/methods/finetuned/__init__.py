"""An encoder that is fine-tuned as a classifier."""
