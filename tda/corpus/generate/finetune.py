"""Fine-tune a generator on articles that are disjoint from the classification texts, with resumable checkpoints."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tda.corpus.documents import Document
from tda.corpus.generate.finetune_settings import FinetuneResult, FinetuneSettings
from tda.corpus.generate.overlap import OverlapIndex
from tda.corpus.prose import extract_prose
from tda.detectors.data.rows import compute_key
from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.methods.loop import TrainingTask, run_training_loop
from tda.detectors.tensors import compute_content_hash
from tda.encoder.device import select_device, select_precision
from tda.encoder.models.hub import add_model_file_versions, from_pretrained
from tda.errors import TdaError, UsageError
from tda.io.storage import NotFound, get_storage, join_uri
from tda.io.storage.directories import open_local_directory, stage_directory

RECORD_FILE_NAME = "finetune.json"
BLOCK_TOKENS = 256
BLOCKS_PER_STEP = 4
_HELD_OUT_FRACTION, _HELD_OUT_BLOCKS = 0.05, 8
_WARMUP_FRACTION = 0.05


def finetune_generator(
    articles: Iterable[Document],
    classification_texts: Iterable[Document],
    settings: FinetuneSettings,
    output_directory: str,
    endpoint: str | None,
    on_step: Callable[[str], None],
) -> FinetuneResult:
    """Fine-tune `settings.model` on `articles` and save it in `output_directory`.

    Training is skipped if the directory already holds the result for the same articles and settings.
    """
    storage, record_uri = get_storage(output_directory, endpoint), join_uri(output_directory, RECORD_FILE_NAME)
    record: dict[str, Any] = {}
    with suppress(NotFound):
        record = json.loads(storage.read(record_uri)[0])
    if not record and any(storage.list_files(output_directory)):
        raise UsageError(f"{output_directory} holds other files, which could be overwritten. Choose a new directory.")
    if record and (previous_model := record["settings"]["model"]) != settings.model:
        raise UsageError(
            f"{output_directory} holds a model fine-tuned from {previous_model}, not {settings.model}. "
            "Choose a new directory."
        )
    texts, overlap_count = _select_disjoint_texts(articles, OverlapIndex(classification_texts), settings.drop_overlap)
    with open_local_directory(settings.model, endpoint) as model_path:
        tokenizer = from_pretrained(AutoTokenizer, model_path)
        train, held_out = _build_token_blocks(texts, tokenizer, settings)
        input_hash = compute_content_hash(
            add_model_file_versions(settings.to_json(), settings.model, endpoint),
            {"train": train, "held out": held_out},
        )
        checkpoint = TrainingCheckpoint(output_directory, endpoint)
        if record.get("given") != input_hash:
            checkpoint.delete_file()
            record = {"given": input_hash, "settings": settings.to_json()}
            storage.write(record_uri, json.dumps(record).encode())
        if "result" not in record:
            model = from_pretrained(AutoModelForCausalLM, model_path, dtype=torch.float32).to(select_device())
            perplexity_before = _compute_perplexity(model, held_out)
            run_training_loop(_GeneratorTrainingTask(model, train, settings), checkpoint, on_step)
            result = FinetuneResult(
                len(texts), overlap_count, train.size, perplexity_before, _compute_perplexity(model, held_out)
            )
            with stage_directory(output_directory, endpoint) as local_directory:
                model.save_pretrained(local_directory)
                tokenizer.save_pretrained(local_directory)
            record["result"] = result.to_json()
            storage.write(record_uri, f"{json.dumps(record, indent=1)}\n".encode())
    checkpoint.delete_file()
    return FinetuneResult.from_json(record["result"])


def _select_disjoint_texts(
    articles: Iterable[Document], overlap: OverlapIndex, drop_overlap: bool
) -> tuple[list[str], int]:
    """Return the articles' distinct non-empty prose, sorted by hash, and the number of overlapping articles."""
    texts, overlap_messages = set(), []
    for article in articles:
        if article.machine or not (prose := extract_prose(article.text, Counter())):
            continue
        if description := overlap.describe_overlap(prose, article.group):
            overlap_messages.append(f"{article.id} shares {description}")
        else:
            texts.add(overlap.remove_shared_sentences(prose))
    if overlap_messages and not drop_overlap:
        raise UsageError(
            f"articles that overlap the classification texts: {len(overlap_messages):,}. For example, "
            f"{overlap_messages[0]}. "
            "The generator would memorize the human class. Use other articles, or pass --drop-overlap."
        )
    return sorted(texts, key=compute_key), len(overlap_messages)


def _build_token_blocks(texts: list[str], tokenizer: Any, settings: FinetuneSettings) -> tuple[np.ndarray, np.ndarray]:
    """Return training and held-out tokens from disjoint articles, each as int32 [blocks, BLOCK_TOKENS]."""
    end_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    article_tokens = [
        np.array(tokenizer.encode(text, split_special_tokens=True, verbose=False) + end_tokens, np.int32)
        for text in texts
    ]
    offsets = np.cumsum([0, *map(len, article_tokens)])
    held_out_count = int(np.searchsorted(offsets, max(_HELD_OUT_FRACTION * offsets[-1], BLOCK_TOKENS)))
    if sum(map(len, article_tokens[held_out_count:])) < BLOCK_TOKENS:
        raise UsageError(
            f"the usable articles ({len(texts):,}) have {offsets[-1]:,} tokens of human prose. Fine-tuning needs "
            f"{BLOCK_TOKENS} training tokens, and as many held-out tokens from other articles. Add articles."
        )

    def sample_blocks(articles: list[np.ndarray], max_blocks: int | None) -> np.ndarray:
        tokens = np.concatenate(articles)
        blocks = tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS].reshape(-1, BLOCK_TOKENS)
        return np.random.default_rng(settings.seed).permutation(blocks)[:max_blocks]

    return sample_blocks(
        article_tokens[held_out_count:], -(-settings.max_tokens // BLOCK_TOKENS) or None
    ), sample_blocks(article_tokens[:held_out_count], _HELD_OUT_BLOCKS)


class _GeneratorTrainingTask(TrainingTask):
    """Trains `model` in place on `blocks`."""

    def __init__(self, model: torch.nn.Module, blocks: np.ndarray, settings: FinetuneSettings) -> None:
        super().__init__(settings.seed)
        self.model, self._blocks, self._learning_rate = model, blocks, settings.learning_rate
        self._steps_per_epoch = -(-len(blocks) // BLOCKS_PER_STEP)
        self._step_count = settings.epochs * self._steps_per_epoch

    def create_model(self) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        return self.model.train(), torch.optim.AdamW(self.model.parameters(), fused=True)

    def is_finished(self) -> bool:
        return self.step >= self._step_count

    def run_step(self) -> str:
        epoch, batch_index = divmod(self.step, self._steps_per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self._blocks))
        block_indices = order[batch_index * BLOCKS_PER_STEP : (batch_index + 1) * BLOCKS_PER_STEP]
        loss = _compute_loss(self.model, self._blocks[block_indices])
        if not loss.isfinite():
            raise TdaError(f"fine-tuning diverged at --learning-rate {self._learning_rate:g}. Pass a smaller value.")
        loss.backward()
        warmup_factor = min((self.step + 1) / math.ceil(_WARMUP_FRACTION * self._step_count), 1)
        self.apply_gradients(self._learning_rate * warmup_factor * (1 - self.step / self._step_count))
        self.step += 1
        return f"step {self.step:,} of {self._step_count:,}, loss {loss.item():.3f}"


def _compute_loss(model: Any, blocks: np.ndarray) -> torch.Tensor:
    ids, device = torch.from_numpy(blocks).to(model.device, torch.long), model.device
    with torch.autocast(device.type, torch.bfloat16, select_precision(device) == "bfloat16"):
        return model(input_ids=ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def _compute_perplexity(model: Any, blocks: np.ndarray) -> float:
    model.eval()
    return float(torch.stack([_compute_loss(model, block[None]) for block in blocks]).mean().exp())
