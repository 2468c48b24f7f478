"""Score texts with the RoBERTa detector, as a baseline."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import orjson

from tda.io.storage import get_storage
from tda.studies.roberta import RobertaDetector
from tda.text.cleanup import hash_text

_MAX_TOKENS = 512


def score_with_roberta(texts: Sequence[str], cache_path: Path, on_step: Callable[[str], None]) -> np.ndarray:
    """Return its log-odds for the first 512 tokens of each text. Scores are cached in the file `cache_path`."""
    scores_by_key: dict[str, float] = orjson.loads(cache_path.read_bytes()) if cache_path.exists() else {}
    keys = list(map(hash_text, texts))
    if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in scores_by_key}:
        missing_keys = list(missing)
        for batch in RobertaDetector(fastest=True).score(list(missing.values()), [_MAX_TOKENS] * len(missing)):
            on_step(f"RoBERTa detector: {len(scores_by_key):,} texts scored")
            scores_by_key.update(zip((missing_keys[index] for index in batch.indices), batch.log_odds, strict=True))
            get_storage(str(cache_path)).write(str(cache_path), orjson.dumps(scores_by_key))
    return np.array([scores_by_key[key] for key in keys])
