"""Load an encoder's tokenizer. That of the shipped encoder needs neither transformers nor torch."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from tda.encoder.models.hub import SHIPPED_ENCODER, download_file, from_pretrained


class MinimalBertTokenizer:
    """The part of the interface of transformers' BERT tokenizer that scoring uses."""

    def __init__(self, path: str) -> None:
        self.backend_tokenizer = Tokenizer.from_file(path)
        self.cls_token_id, self.sep_token_id, self.pad_token_id = map(
            self.backend_tokenizer.token_to_id, ("[CLS]", "[SEP]", "[PAD]")
        )

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def tokenize(self, text: str) -> list[str]:
        return self.backend_tokenizer.encode(text, add_special_tokens=False).tokens

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.backend_tokenizer.id_to_token(token_id) or "" for token_id in ids]

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens)


def load_tokenizer(name: str) -> Any:
    """Return the tokenizer of the encoder `name`, which is a hub name or a directory."""
    if name == SHIPPED_ENCODER:
        return MinimalBertTokenizer(download_file(name, "tokenizer.json"))
    from transformers import AutoTokenizer

    return from_pretrained(AutoTokenizer, name)
