"""Detect overlap between a generator's training articles and the classification texts."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from tda.corpus.clean import MIN_SHARED_SENTENCES, hash_sentence, hash_sentences
from tda.corpus.documents import Document
from tda.corpus.prose import extract_prose
from tda.text.sentences import iter_sentences


class OverlapIndex:
    """An index of the classification texts by group and by sentence hash."""

    def __init__(self, texts: Iterable[Document]) -> None:
        self._text_id_by_group: dict[str, str] = {}
        self._text_indices_by_hash: dict[int, list[int]] = defaultdict(list)
        self._texts: list[tuple[str, int]] = []
        for index, text in enumerate(texts):
            keys = hash_sentences(extract_prose(text.text, Counter()))
            self._texts.append((text.id, len(keys)))
            for key in keys:
                self._text_indices_by_hash[key].append(index)
            if text.group:
                self._text_id_by_group[text.group] = text.id

    def describe_overlap(self, prose: str, group: str | None) -> str | None:
        """Describe how `prose` or `group` overlaps a classification text, or return None.

        Fewer than `MIN_SHARED_SENTENCES` shared sentences count as overlap only if they make up a whole text.
        """
        if group in self._text_id_by_group:
            return f"its group with {self._text_id_by_group[group]}"
        keys = hash_sentences(prose)
        for index, shared_count in Counter(
            text_index for key in keys for text_index in self._text_indices_by_hash.get(key, ())
        ).most_common():
            text_id, sentence_count = self._texts[index]
            if shared_count >= min(MIN_SHARED_SENTENCES, sentence_count, len(keys)):
                return f"{shared_count} of its sentences with {text_id}"
        return None

    def remove_shared_sentences(self, prose: str) -> str:
        """Return `prose` without indexed sentences, since several articles together could contain a whole text."""
        return " ".join(
            sentence for sentence in iter_sentences(prose) if hash_sentence(sentence) not in self._text_indices_by_hash
        )
