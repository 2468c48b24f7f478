"""Small training sets and trainers for the tiny models."""

from dataclasses import replace

import numpy as np

from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.ensemble.ngram_training import NgramSettings
from tda.detectors.methods.ensemble.texts import TrainingTexts
from tda.detectors.methods.ensemble.trainer import EnsembleTrainer
from tda.workflows.extract.job import ExtractOptions
from tda.workflows.train.ensemble import make_recipe_settings
from tests.support import tiny_models


def make_texts(indices):
    """Texts with an odd index are machine text."""
    texts = [row["text"] for row in tiny_models.make_rows(indices)]
    return TrainingTexts(texts, np.array(indices) % 2, np.full(len(texts), "domain", object))


def make_trainer(directory, encoder, language_model=None, on_step=lambda _: None):
    options = ExtractOptions(str(encoder), "float32", window_tokens=48, language_model=language_model)
    settings = make_recipe_settings("thorough", options, learning_rate=0.01)
    settings = replace(settings, step_count=100, ngrams=NgramSettings(bucket_count=1 << 12))
    return EnsembleTrainer(
        make_texts(range(80)), make_texts(range(80, 120)), settings, StageCache(str(directory)), on_step
    )
