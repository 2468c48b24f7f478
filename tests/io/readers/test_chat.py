import pyarrow as pa
import pytest

from tests.support.datasets.sample_files import build_json_lines, build_parquet

SHAREGPT = [{"from": role, "value": role} for role in ("system", "human", "gpt", "human")] + [
    {"from": "gpt", "value": "last"}
]
OPENAI = [
    {"role": "developer", "content": "rules"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "search"}}]},
    {"role": "tool", "content": "result"},
    {"role": "assistant", "content": [{"type": "text", "text": "one"}, {"type": "refusal", "refusal": "no"}]},
    {"role": "assistant", "content": "two"},
]
ANTHROPIC = [
    {"role": "user", "content": [{"type": "text", "text": "question"}]},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "one"}, {"type": "tool_use"}],
    },
]


@pytest.mark.parametrize(
    ("messages", "key", "expected"),
    [
        (SHAREGPT, "chat", "gpt\n\nlast"),
        (SHAREGPT, "chat.-1.value", "last"),
        (SHAREGPT, "chat.-5.value", "system"),
        (SHAREGPT, "chat.1.value", "human"),
        (SHAREGPT, "chat.-1", "last"),
        (OPENAI, "chat", "one\n\ntwo"),
        (ANTHROPIC, "chat", "one"),
        (ANTHROPIC, "chat.0.content", "question"),
    ],
)
def test_text_key_selects_chat_turns(read_rows, messages, key, expected):
    assert read_rows("a.jsonl", build_json_lines([{"chat": messages}]), text_key=key)[0].text == expected


@pytest.mark.parametrize(("key", "expected"), [("chat", "gpt\n\nlast"), ("chat.-1.value", "last")])
def test_text_key_selects_chat_turns_in_parquet(read_rows, key, expected):
    assert read_rows("a.parquet", build_parquet(pa.table({"chat": [SHAREGPT]})), text_key=key)[0].text == expected


def test_messages_without_assistant_text_are_empty(read_rows):
    rows = read_rows("a.jsonl", build_json_lines([{"text": SHAREGPT[:2]}, {"text": []}, {"text": [{"say": "a"}]}]))
    assert [row.status for row in rows] == ["empty", "empty", "invalid"]


def test_negative_index_matches_no_other_item_or_column(read_rows):
    records = [{"text": "a", "tags": ["x"], "list": {"1": "y"}, "flat.1": "z"}]
    assert (
        read_rows("a.jsonl", build_json_lines(records), keep=("tags.-2", "list.-1", "flat.-1"))[0].values == (None,) * 3
    )
