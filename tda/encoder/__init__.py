"""Split texts into token windows, run models on them, and compute feature columns."""
