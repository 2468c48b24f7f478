"""Extract keywords from English texts with TF-IDF and YAKE."""

from collections.abc import Sequence

import numpy as np
import yake
from sklearn.feature_extraction.text import TfidfVectorizer

KEYWORD_COUNT = 10
MAX_YAKE_WORDS = 10_000
_MAX_WORD_LENGTH = 40


def extract_tfidf_keywords(texts: Sequence[str]) -> tuple[str, ...]:
    """Return the `KEYWORD_COUNT` words with the highest mean TF-IDF weight."""
    vectorizer = TfidfVectorizer(stop_words="english", token_pattern=rf"\b[^\W\d_]{{3,{_MAX_WORD_LENGTH}}}\b")
    if not any(map(vectorizer.build_analyzer(), texts)):
        return ()
    weights = np.asarray(vectorizer.fit_transform(texts).sum(axis=0)).ravel()
    return tuple(vectorizer.get_feature_names_out()[np.argsort(-weights, kind="stable")[:KEYWORD_COUNT]].tolist())


def extract_yake_keywords(texts: Sequence[str]) -> tuple[str, ...]:
    """Return single-word YAKE keywords. YAKE is slow, so it reads only about the first `MAX_YAKE_WORDS` words."""
    words: list[str] = []
    for text in texts:
        if len(words) >= MAX_YAKE_WORDS:
            break
        words += (word for word in text.split() if len(word) <= _MAX_WORD_LENGTH)
    extractor = yake.KeywordExtractor(lan="en", n=1, top=KEYWORD_COUNT, dedup_lim=1.0)
    return tuple(word for word, _ in extractor.extract_keywords(" ".join(words)))
