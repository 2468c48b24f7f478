"""Tokenize the prefixes of texts, with a compiled kernel for BERT's tokenizers and with the library for others."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from tda.text.slices import TextSlices

if TYPE_CHECKING:
    from tda.text.wordpiece import WordPieceTokenizer


class TokenPrefixes(NamedTuple):
    """The first tokens of each text. `ids` is int32 [texts, max tokens], and undefined after the first `counts`.

    `ends` is the offset in the code points after the last token, or the end of a text that has too few tokens.
    """

    ids: np.ndarray
    counts: np.ndarray
    ends: np.ndarray


type TokenizeFunction = Callable[[TextSlices, int], TokenPrefixes]


def configure_backend(tokenizer: Any) -> Any:
    """Return the backend of `tokenizer`, with truncation and padding off, set to treat a literal [SEP] as text."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    return backend


class PrefixTokenizer:
    """Return the same tokens as `backend`, which comes from `configure_backend`. Thread-safe."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __call__(self, texts: TextSlices, max_tokens: int) -> TokenPrefixes:
        """Return up to `max_tokens` tokens from the start of each of `texts`."""
        text_count = len(texts.starts)
        prefixes = TokenPrefixes(
            np.empty((text_count, max_tokens), np.int32), np.full(text_count, -1), texts.ends.copy()
        )
        if self._wordpiece:
            self._wordpiece.tokenize_prefixes(texts, *prefixes)
        if len(remaining_indices := np.flatnonzero(prefixes.counts < 0)):
            self._tokenize_with_backend(texts, remaining_indices, prefixes)
        return prefixes

    def __getstate__(self) -> dict[str, Any]:
        """Omit the kernel's tables, which are large and quick to rebuild."""
        return {"_backend": self._backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._backend = state["_backend"]
        self._backend.encode_special_tokens = True  # the library does not pickle this setting

    @cached_property
    def _wordpiece(self) -> WordPieceTokenizer | None:
        backend = self._backend
        if not (
            isinstance(backend.normalizer, BertNormalizer)
            and isinstance(backend.pre_tokenizer, BertPreTokenizer)
            and isinstance(backend.model, WordPiece)
            and all(token.special for token in backend.get_added_tokens_decoder().values())
        ):
            return None
        from tda.text.wordpiece import WordPieceTokenizer  # imports Numba

        return WordPieceTokenizer(backend)

    def _tokenize_with_backend(self, texts: TextSlices, indices: np.ndarray, prefixes: TokenPrefixes) -> None:
        max_tokens = prefixes.ids.shape[1]
        encodings = self._backend.encode_batch(texts.select_texts(indices).to_texts(), add_special_tokens=False)
        for index, encoding in zip(indices, encodings, strict=True):
            prefixes.counts[index] = count = min(len(encoding), max_tokens)
            prefixes.ids[index, :count] = encoding.ids[:count]
            if count == max_tokens:
                prefixes.ends[index] = texts.starts[index] + encoding.token_to_chars(count - 1)[1]
