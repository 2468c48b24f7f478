"""BERT's normalizer, pre-tokenizer and WordPiece model as one Numba kernel, with the `tokenizers` library's results.

The normalizer and the pre-tokenizer treat each character independently. So the library is called once per distinct
character, and the kernel reads its answers from a table. The vocabulary is a trie in an open-addressing hash table.
Most words are one ASCII token. A second table finds those in one lookup, and only the others go through the trie.
"""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from tda.features.cpu.jit import as_int, kernel, kernel_helper
from tda.features.cpu.weight_rows import prefetch_value
from tda.text.slices import TextSlices

# The lengths of a character that needs the library and of a new character, and the token counts of texts with them.
_UNSUPPORTED, _UNCACHED = -1, -2
_CODE_POINT_BITS = 21
_CODE_POINT_MASK = (1 << _CODE_POINT_BITS) - 1
_MAX_NORMALIZED_LENGTH = 4
# A character's class is the number of pre-tokens that it gives between two letters.
_LETTER, _SPACE, _PUNCTUATION = 1, 2, 3
# A word of at most 13 ASCII characters is packed into two int64: its tail of 8 bytes, and its head before them.
_MAX_PACKED_LENGTH = 13
_TOKEN_ID_BITS = 23  # the rest of the head's int64
_UNPACKABLE_BYTE = 0xFF
_ROOT = 0
_ABSENT = -1
_HEAD_MULTIPLIER = 0x2545F4914F6CDD1D
_HASH_MULTIPLIER, _HASH_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class _CharacterTable(NamedTuple):
    """The normalized form of each code point."""

    lengths: np.ndarray  # int8 [code points]: a count, _UNCACHED or _UNSUPPORTED
    characters: np.ndarray  # int32 [code points, _MAX_NORMALIZED_LENGTH]: `class << _CODE_POINT_BITS | code point`


class _Vocabulary(NamedTuple):
    """A trie whose nodes are the slots of a hash table."""

    keys: np.ndarray  # int64 [slots]: `parent << _CODE_POINT_BITS | code point`, or _ABSENT
    token_ids: np.ndarray  # int32 [slots]: the token that ends at the node, or _ABSENT
    continuation_root: int  # the node of "##"
    unknown_token_id: int
    max_word_length: int


class WordPieceTokenizer:
    """Tokenize as `backend` does, which has a `BertNormalizer`, a `BertPreTokenizer` and `WordPiece`. Thread-safe."""

    def __init__(self, backend: Any) -> None:
        self._normalizer, self._pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._vocabulary, self._word_table = _build_vocabulary(backend)
        self._table = _CharacterTable(
            np.full(1 << _CODE_POINT_BITS, _UNCACHED, np.int8),
            np.zeros((1 << _CODE_POINT_BITS, _MAX_NORMALIZED_LENGTH), np.int32),  # unused pages take no memory
        )
        self._cache_characters(np.arange(128))
        self._byte_table = _build_byte_table(self._table)

    def tokenize_prefixes(self, texts: TextSlices, ids: np.ndarray, counts: np.ndarray, ends: np.ndarray) -> None:
        """Write the `ids` that fit and their `counts`. Where a row is full, write the end of its last token.

        The count is negative for a text in which normalization could reorder characters.
        """
        max_length = (texts.ends - texts.starts).max(initial=0) + 1
        words = np.empty((ids.shape[1], 4), np.int64)
        normalized, source_indices = np.empty((2, _MAX_NORMALIZED_LENGTH * max_length), np.int32)
        # Numba takes much longer to dispatch on named tuples.
        tables = self._byte_table, tuple(self._table), tuple(self._vocabulary), self._word_table
        counts[:] = _UNCACHED
        while True:
            _tokenize_texts(*texts, tables, (words, normalized, source_indices), ids, counts, ends)
            if not len(uncached_indices := np.flatnonzero(counts == _UNCACHED)):
                return
            for index in uncached_indices:
                self._cache_characters(texts.code_points[texts.starts[index] : texts.ends[index]])

    def _cache_characters(self, code_points: np.ndarray) -> None:
        lengths, characters = self._table
        for code_point in set(code_points[lengths[code_points] == _UNCACHED].tolist()):
            normalized = self._normalizer.normalize_str(chr(code_point))
            if len(normalized) > _MAX_NORMALIZED_LENGTH or any(map(unicodedata.combining, normalized)):
                lengths[code_point] = _UNSUPPORTED
                continue
            for index, character in enumerate(normalized):
                character_class = len(self._pre_tokenizer.pre_tokenize_str(f"a{character}a"))
                characters[code_point, index] = character_class << _CODE_POINT_BITS | ord(character)
            lengths[code_point] = len(normalized)  # last, since another thread may be reading the table


def _build_byte_table(table: _CharacterTable) -> np.ndarray:
    """Return `class << 8 | normalized byte` for each ASCII code point, then one entry for all other code points.

    A character that does not normalize to one ASCII character is an unpackable letter.
    """
    classes, code_points = np.divmod(table.characters[:128, 0], 1 << _CODE_POINT_BITS)
    is_packable = (table.lengths[:128] == 1) & (code_points > 0) & (code_points < 128)
    unpackable = _LETTER << 8 | _UNPACKABLE_BYTE
    return np.append(np.where(is_packable, classes << 8 | code_points, unpackable), unpackable)


def _build_vocabulary(backend: Any) -> tuple[_Vocabulary, np.ndarray]:
    """Return the trie, and the word table: int64 [slots, 2], a hash table of the tokens that can be packed.

    A slot has the tail and `head << _TOKEN_ID_BITS | token id`, so a lookup reads one cache line. Empty slots are 0.
    """
    model, token_ids = backend.model, backend.get_vocab(with_added_tokens=False)
    tokens = TextSlices.from_texts([model.continuing_subword_prefix, *token_ids])
    ids = np.array([_ABSENT, *token_ids.values()], np.int32)
    order = np.argsort(ids)  # frequent tokens have low ids, and those inserted first have no collisions
    tokens, ids, nodes = tokens.select_texts(order), ids[order], np.empty(len(ids), np.int64)
    keys = np.full(1 << (len(tokens.code_points) + 1).bit_length(), _ABSENT, np.int64)
    keys[_ROOT] = np.iinfo(np.int64).max  # occupied, and no node's key
    word_table = np.zeros((2 << len(ids).bit_length(), 2), np.int64)
    max_word_length = model.max_input_chars_per_word
    _insert_tokens(*tokens, ids, keys, nodes, word_table, min(max_word_length, _MAX_PACKED_LENGTH))
    node_token_ids = np.full(len(keys), _ABSENT, np.int32)
    node_token_ids[nodes[1:]] = ids[1:]
    return _Vocabulary(keys, node_token_ids, int(nodes[0]), token_ids[model.unk_token], max_word_length), word_table


@kernel_helper
def _compute_hash(key: int) -> int:
    return as_int(np.uint64(key) * _HASH_MULTIPLIER >> _HASH_SHIFT)


@kernel_helper
def _find_slot(keys: np.ndarray, key: int) -> int:
    """Return the slot that holds `key`, or the empty slot where it belongs.

    The first choice is the slot after the parent's, which is usually in the same cache line.
    """
    slot = ((key >> _CODE_POINT_BITS) + 1) & (len(keys) - 1)
    if keys[np.uint64(slot)] == key or keys[np.uint64(slot)] == _ABSENT:
        return slot
    slot = _compute_hash(key) & (len(keys) - 1)
    while keys[np.uint64(slot)] != key and keys[np.uint64(slot)] != _ABSENT:
        slot = (slot + 1) & (len(keys) - 1)
    return slot


@kernel_helper
def _append_byte(head: int, tail: int, byte: int) -> tuple[int, int]:
    return head << 8 | tail >> 56 & 0xFF, tail << 8 | byte


@kernel_helper
def _get_first_word_slot(word_table: np.ndarray, head: int, tail: int) -> int:
    return _compute_hash(head * _HEAD_MULTIPLIER ^ tail) & (len(word_table) - 1)


@kernel_helper
def _find_word_slot(word_table: np.ndarray, head: int, tail: int) -> int:
    """Return the slot of `word_table` that holds the word, or the empty slot where it belongs."""
    slot = _get_first_word_slot(word_table, head, tail)
    while True:
        entry = word_table[np.uint64(slot)]
        if not entry[0] or (entry[0] == tail and entry[1] >> _TOKEN_ID_BITS == head):
            return slot
        slot = (slot + 1) & (len(word_table) - 1)


@kernel_helper
def _prefetch_word_slots(word_table: np.ndarray, words: np.ndarray) -> None:
    """Overlap the cache misses of the lookups of `words`, which come from `_split_words`."""
    for index in range(len(words)):
        slot = _get_first_word_slot(word_table, words[index, 2], words[index, 3])
        prefetch_value(word_table, slot * word_table.shape[1])


@kernel
def _insert_tokens(
    code_points: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    ids: np.ndarray,
    keys: np.ndarray,
    nodes: np.ndarray,
    word_table: np.ndarray,
    max_packed_length: int,
) -> None:
    """Insert each token into the trie's `keys` and into `word_table`, and write the node at which it ends."""
    for index in range(len(ids)):
        node, head, tail = as_int(_ROOT), as_int(0), as_int(0)
        is_packable = ends[index] - starts[index] <= max_packed_length and 0 <= ids[index] < 1 << _TOKEN_ID_BITS
        for position in range(starts[index], ends[index]):
            code_point = as_int(code_points[position])
            key = node << _CODE_POINT_BITS | code_point
            node = _find_slot(keys, key)
            keys[node] = key
            head, tail = _append_byte(head, tail, code_point)
            is_packable &= 0 < code_point < 128
        nodes[index] = node
        if is_packable:
            entry = word_table[_find_word_slot(word_table, head, tail)]
            entry[0], entry[1] = tail, head << _TOKEN_ID_BITS | ids[index]


@kernel_helper
def _split_words(text: np.ndarray, offset: int, byte_table: np.ndarray, max_count: int, words: np.ndarray) -> int:
    """Write the start, end, head and tail of up to `max_count` words from `offset` of `text`. Return their count.

    Words end at ASCII spaces and punctuation. The loop does not branch on them, which would often be mispredicted.
    """
    count = start = head = tail = as_int(0)
    previous_class = as_int(_SPACE)
    for index in range(offset, len(text)):
        entry = byte_table[np.uint64(min(as_int(text[np.uint64(index)]), 128))]
        character_class = entry >> 8
        continues_word = (character_class == _LETTER) & (previous_class == _LETTER)
        count += (previous_class != _SPACE) & (not continues_word)
        if count == max_count:
            return count
        start = start if continues_word else index
        head, tail = _append_byte(head * continues_word, tail * continues_word, entry & 0xFF)
        word = words[np.uint64(count)]
        word[0], word[1], word[2], word[3] = start, index + 1, head, tail
        previous_class = character_class
    return count + (previous_class != _SPACE)


@kernel_helper
def _normalize_text(
    text: np.ndarray, table: _CharacterTable, normalized: np.ndarray, source_indices: np.ndarray
) -> int:
    """Write each normalized character and its index in `text`. Return their count, or a negative length."""
    count = 0
    for index in range(len(text)):
        length = table.lengths[text[index]]
        if length < 0:
            return as_int(length)
        if length == 1:  # the usual case, without the cost of a loop
            normalized[np.uint64(count)], source_indices[np.uint64(count)] = table.characters[text[index], 0], index
        else:
            for part in range(length):
                normalized[count + part], source_indices[count + part] = table.characters[text[index], part], index
        count += length
    return count


@kernel_helper
def _match_longest_token(word: np.ndarray, start: int, vocabulary: _Vocabulary) -> tuple[int, int]:
    """Return the id and end of the longest token at `start` of `word`. The end is `start` if there is none."""
    node, end = vocabulary.continuation_root if start else as_int(_ROOT), start
    while end < len(word):
        child = _find_slot(vocabulary.keys, node << _CODE_POINT_BITS | word[np.uint64(end)] & _CODE_POINT_MASK)
        if vocabulary.keys[np.uint64(child)] == _ABSENT:
            break
        node, end = child, end + 1
    while end > start and vocabulary.token_ids[np.uint64(node)] == _ABSENT:
        node, end = vocabulary.keys[np.uint64(node)] >> _CODE_POINT_BITS, end - 1
    return as_int(vocabulary.token_ids[np.uint64(node)]), end


@kernel_helper
def _tokenize_word(word: np.ndarray, vocabulary: _Vocabulary, ids: np.ndarray) -> tuple[int, int]:
    """Write the tokens of `word` that fit in `ids`. Return their count, and the offset after the last."""
    count = start = written_end = as_int(0)
    while start < len(word) <= vocabulary.max_word_length:
        token_id, end = _match_longest_token(word, start, vocabulary)
        if end == start:
            break
        if count < len(ids):
            ids[np.uint64(count)] = token_id
            count, written_end = count + 1, end
        start = end
    if start < len(word):
        ids[0] = vocabulary.unknown_token_id
        return as_int(1), len(word)
    return count, written_end


@kernel_helper
def _tokenize_normalized(text: np.ndarray, vocabulary: _Vocabulary, ids: np.ndarray) -> tuple[int, int]:
    """Write the tokens of `text` that fit in `ids`. Return their count, and the offset after the last."""
    count = start = written_end = as_int(0)
    while start < len(text) and count < len(ids):
        character_class, end = text[np.uint64(start)] >> _CODE_POINT_BITS, start + 1
        if character_class == _LETTER:
            while end < len(text) and text[np.uint64(end)] >> _CODE_POINT_BITS == _LETTER:
                end += 1
        if character_class != _SPACE:
            word_token_count, word_end = _tokenize_word(text[start:end], vocabulary, ids[count:])
            count, written_end = count + word_token_count, start + word_end
        start = end
    return count, written_end


@kernel_helper
def _tokenize_text(
    text: np.ndarray,
    byte_table: np.ndarray,
    table: _CharacterTable,
    vocabulary: _Vocabulary,
    word_table: np.ndarray,
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray],
    ids: np.ndarray,
) -> tuple[int, int]:
    """Write the tokens that fit in `ids`. Return their count or a negative length, and the offset after the last."""
    words, normalized, source_indices = buffers
    count = written_end = end = index = word_count = as_int(0)
    while count < len(ids):
        if index == word_count:  # a word may have no tokens, so one split may not fill `ids`
            index, word_count = as_int(0), _split_words(text, end, byte_table, len(ids) - count, words)
            if not word_count:
                break
            _prefetch_word_slots(word_table, words[:word_count])
        start, end, head, tail = words[index, 0], words[index, 1], words[index, 2], words[index, 3]
        index += 1
        entry = word_table[_find_word_slot(word_table, head, tail)]
        if entry[0] and end - start <= _MAX_PACKED_LENGTH:
            ids[np.uint64(count)] = entry[1] & (1 << _TOKEN_ID_BITS) - 1
            count, written_end = count + 1, end
            continue
        length = _normalize_text(text[start:end], table, normalized, source_indices)
        if length < 0:
            return length, written_end
        word_token_count, word_end = _tokenize_normalized(normalized[:length], vocabulary, ids[count:])
        if word_token_count:
            count, written_end = count + word_token_count, start + source_indices[word_end - 1] + 1
    return count, written_end


@kernel
def _tokenize_texts(
    code_points: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    tables: tuple[Any, ...],
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray],
    ids: np.ndarray,
    token_counts: np.ndarray,
    prefix_ends: np.ndarray,
) -> None:
    """Tokenize the texts whose `token_counts` are `_UNCACHED`."""
    byte_table, table = tables[0], _CharacterTable(*tables[1])
    vocabulary, word_table = _Vocabulary(*tables[2]), tables[3]
    for index in range(len(ids)):
        if token_counts[index] != _UNCACHED:
            continue
        text = code_points[starts[index] : ends[index]]
        count, end = _tokenize_text(text, byte_table, table, vocabulary, word_table, buffers, ids[index])
        token_counts[index] = count
        if count == ids.shape[1]:
            prefix_ends[index] = starts[index] + end
