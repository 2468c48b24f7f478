"""Score each window with a published sequence classifier, such as another detector."""

import numpy as np
import torch

from tda.encoder.models.bert import build_model_inputs, hash_model
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.onednn_linear import optimize_linear_layers
from tda.encoder.models.passages import PassageModel, select_attention
from tda.encoder.settings import EXTERNAL_COLUMNS
from tda.errors import UsageError
from tda.text.prefix_tokenizer import configure_backend

_RESERVED_POSITIONS = 2  # RoBERTa's positions start after its padding index


class ExternalClassifier(PassageModel):
    """A Hugging Face classifier by name or directory. Its column is the log-odds of its first label."""

    columns = EXTERNAL_COLUMNS

    def __init__(self, name: str, device: torch.device, window_tokens: int, precision: str = "float32") -> None:
        from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

        config = from_pretrained(AutoConfig, name)
        # transformers would add a random head to a model that has none.
        is_classifier = any(item.endswith("ForSequenceClassification") for item in config.architectures or ())
        tokenizer = from_pretrained(AutoTokenizer, name)
        if not is_classifier or tokenizer.cls_token_id is None or tokenizer.sep_token_id is None:
            raise UsageError(
                f'"{name}" is not a BERT-family sequence classifier. Pass such a model as --external-classifier.'
            )
        options = {"dtype": torch.float32, "attn_implementation": select_attention(device, precision)}
        model = from_pretrained(AutoModelForSequenceClassification, name, **options).requires_grad_(False).eval()
        self.weights_hash = hash_model([model], tokenizer)
        self._model, self._device = model.to(device, getattr(torch, precision)), device
        optimize_linear_layers(model)
        self._special_ids, self._padding_id = (tokenizer.cls_token_id, tokenizer.sep_token_id), tokenizer.pad_token_id
        max_length = min(2 * window_tokens, config.max_position_embeddings - _RESERVED_POSITIONS)
        self._max_tokens = max_length - len(self._special_ids)
        self._backend = configure_backend(tokenizer)

    def _tokenize_passages(self, passages: list[str]) -> list[list[int]]:
        start_id, end_id = self._special_ids
        encodings = self._backend.encode_batch(passages, add_special_tokens=False)
        return [[start_id, *encoding.ids[: self._max_tokens], end_id] for encoding in encodings]

    @torch.inference_mode()
    def _compute_rows(self, window_tokens: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(tokens) for tokens in window_tokens])
        ids = np.array([tokens + [self._padding_id] * (lengths[0] - len(tokens)) for tokens in window_tokens])
        logits = self._model(**build_model_inputs(ids, lengths, self._device)).logits.float()
        if logits.shape[1] > 1:
            logits = logits[:, :1] - logits[:, 1:].logsumexp(1, keepdim=True)
        return logits.cpu().numpy()
