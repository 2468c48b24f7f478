from functools import partial
from io import BufferedReader, BytesIO, TextIOWrapper
from itertools import product

import pytest

from tda.io.readers.source import InputSource
from tda.io.storage import StoredFile


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 100])
def test_chunks_match_universal_newlines_mode(monkeypatch, chunk_size):
    monkeypatch.setattr("tda.io.readers.source._CHUNK_CHARACTERS", chunk_size)
    for content in map(bytes, product(b"a\r\n", repeat=6)):
        source = InputSource(StoredFile("a.txt", len(content), "1"), BufferedReader(BytesIO(content)))
        read_line = partial(TextIOWrapper(BytesIO(content), "utf-8", newline="").readline, chunk_size)
        assert list(source.iter_chunks()) == list(iter(read_line, ""))
