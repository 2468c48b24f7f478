import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tda
from tda.errors import UsageError
from tests.support import tiny_models


def test_transformer_works_in_cross_validated_pipeline(tiny_encoder):
    table = pd.DataFrame(tiny_models.make_rows(range(60)))
    features = tda.TopologicalFeatures(tiny_encoder, families=["pattern"])
    pipeline = make_pipeline(features, StandardScaler(), LogisticRegression())
    assert cross_val_score(pipeline, table["text"], table["label"], cv=3).mean() > 0.9


def test_transformer_names_columns_and_supports_pickling(tiny_encoder):
    features = tda.TopologicalFeatures(tiny_encoder).set_output(transform="pandas")
    texts = [tiny_models.make_text(0), "", tiny_models.make_text(1, words=400)]
    frame = features.fit_transform(texts)
    assert frame.shape == (3, 4 * 63)
    assert frame.columns[0] == "L0H0.edges@0.025"
    assert frame.equals(pickle.loads(pickle.dumps(features)).transform(texts))


def test_long_text_is_token_weighted_mean_of_windows(tiny_encoder):
    features = tda.TopologicalFeatures(tiny_encoder, families=["pattern"], precision="float32")
    whole, first, second = features.transform(["old " * 126 + "river " * 30, "old " * 126, "river " * 30])
    np.testing.assert_allclose(whole, (128 * first + 32 * second) / 160, atol=1e-5)


@pytest.mark.parametrize("texts", ["one text", pd.DataFrame({"text": ["a"]}), {"text": ["a"]}, ["a", None]])
def test_input_other_than_a_text_column_is_rejected(tiny_encoder, texts):
    with pytest.raises(UsageError, match="text"):
        tda.TopologicalFeatures(tiny_encoder).transform(texts)


def test_text_without_tokens_produces_nan_row(tiny_encoder):
    rows = tda.TopologicalFeatures(tiny_encoder).transform(["", tiny_models.make_text(0), " \n\u200b"])
    assert np.isnan(rows[[0, 2]]).all()
    assert np.isfinite(rows[1]).all()


def test_transformer_pickled_without_cleanup_version_keeps_code(tiny_encoder):
    prose = "The river ran past our house and we swam there every summer until dusk. " * 3
    texts = [prose, f"{prose}\n```\ndef add(a, b):\n    total = sum([a, b])\n    return int(total)\n```"]
    transformer = tda.TopologicalFeatures(tiny_encoder, families=["pattern"], precision="float32").fit()
    assert np.allclose(*pickle.loads(pickle.dumps(transformer)).transform(texts), atol=1e-5)
    del transformer.cleanup_
    assert not np.allclose(*pickle.loads(pickle.dumps(transformer)).transform(texts), atol=1e-5)
