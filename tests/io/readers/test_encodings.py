import pytest

from tda.errors import UsageError
from tda.io.rows import ReadSettings, SourceError

TEXTS = ["plain", "machine\u2019s café", "human \u201cquote\u201d"]
CONTENTS = {
    "a.csv": "text\r\n" + "".join(f"{text}\r\n" for text in TEXTS),
    "a.txt": "".join(f"{text}\n" for text in TEXTS),
    "a.jsonl": "".join(f'{{"text": "{text}"}}\n' for text in TEXTS),
}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_byte_order_mark_overrides_encoding_option(read_rows, name, codec, encoding):
    rows = read_rows(name, f"\ufeff{CONTENTS[name]}".encode(codec), lines=True, encoding=encoding)
    assert [row.text for row in rows] == TEXTS


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize(("codec", "label"), [("cp1252", "cp1252"), ("cp1252", "latin-1"), ("utf-16-be", "UTF_16_BE")])
def test_encoding_option_applies_without_byte_order_mark(read_rows, name, codec, label):
    assert [row.text for row in read_rows(name, CONTENTS[name].encode(codec), lines=True, encoding=label)] == TEXTS


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_undecodable_rows_are_invalid_and_file_raises(local_root, name):
    statuses = []
    with pytest.raises(SourceError, match=rf"{name} is not UTF-8 in 2 rows.*--encoding cp1252"):
        statuses.extend(
            row.status for row in local_root.create_reader(name, CONTENTS[name].encode("cp1252"), lines=True)
        )
    assert statuses == ["ok", "invalid", "invalid"]


@pytest.mark.parametrize("name", ["a.txt", "a.html"])
def test_undecodable_document_raises(read_rows, name):
    with pytest.raises(SourceError, match="--encoding cp1252"):
        read_rows(name, b"caf\xe9")
    assert read_rows(name, b"caf\xe9", encoding="cp1252")[0].text == "café"


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32"])
def test_undeclared_utf16_or_utf32_raises(local_root, name, codec):
    with pytest.raises(SourceError, match="--encoding utf-16le"):
        next(iter(local_root.create_reader(name, CONTENTS[name].encode(codec), lines=True)))


def test_utf16_truncated_inside_character_raises(read_rows):
    with pytest.raises(SourceError, match="is not UTF-16LE"):
        read_rows("a.txt", "one\ntwo".encode("utf-16")[:-1], lines=True)


@pytest.mark.parametrize(
    ("byte_order_mark", "codec", "encoding"), [("\ufeff", "utf-16-be", None), ("", "cp1252", "cp1252")]
)
def test_split_preserves_encoding(split_content, byte_order_mark, codec, encoding):
    outputs = split_content("a.csv", f"{byte_order_mark}{CONTENTS['a.csv']}".encode(codec), encoding=encoding)
    expected = [f"{byte_order_mark}text\r\n{TEXTS[0]}\r\n{TEXTS[2]}\r\n", f"{byte_order_mark}text\r\n{TEXTS[1]}\r\n"]
    assert outputs == [text.encode(codec) for text in expected]


@pytest.mark.parametrize("label", ["", "rot13", "iso-2022-kr"])
def test_unknown_encoding_raises_usage_error(label):
    with pytest.raises(UsageError, match="unknown --encoding"):
        ReadSettings(encoding=label)
