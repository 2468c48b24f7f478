"""The assistant's text in chat messages of the OpenAI, ShareGPT and Anthropic layouts."""

from typing import Any

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ASSISTANT_ROLES = frozenset(("assistant", "gpt", "chatgpt", "bard", "bing", "claude", "model", "bot", "chatbot", "ai"))
_TEXT_BLOCK_TYPES = ("text", "output_text", "input_text", None)


def extract_chat_text(value: Any) -> str | None:
    """Return the assistant's turns of a message list or one message, or the text blocks of a content list.

    Turns are joined by a blank line. The result is empty if there is no such text, and None for any other value.
    """
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        return None
    if not items or any(map(_get_role, items)):
        return _join_texts([_extract_content(item) for item in items if _get_role(item) in _ASSISTANT_ROLES])
    if isinstance(value, list) and all(isinstance(item.get("type"), str) for item in items):
        return _join_blocks(items)
    return None


def _get_role(message: dict[str, Any]) -> str | None:
    return next((role.strip().lower() for key in _ROLE_KEYS if isinstance(role := message.get(key), str)), None)


def _extract_content(message: dict[str, Any]) -> str:
    content = next((message[key] for key in _CONTENT_KEYS if message.get(key)), "")
    return _join_blocks(content if isinstance(content, list) else [content])


def _join_blocks(blocks: list[Any]) -> str:
    """Join the text of `blocks`, omitting tool calls, images and reasoning blocks."""
    return _join_texts(
        [
            block.get("text") if isinstance(block, dict) and block.get("type") in _TEXT_BLOCK_TYPES else block
            for block in blocks
        ]
    )


def _join_texts(texts: list[Any]) -> str:
    return "\n\n".join(text for text in texts if isinstance(text, str) and text.strip())
