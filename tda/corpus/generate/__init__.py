"""Generate machine text with a causal language model, and fine-tune such a model."""
