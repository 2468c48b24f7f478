"""Write the fixtures of `training-1`: `python -m tests.stored.make_training DIRECTORY`, from the project's root.

Each run in `RUNS` is interrupted, which leaves its checkpoint, and is then resumed, which gives its expected result.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tda.corpus.documents import Document
from tda.corpus.generate.finetune import finetune_generator
from tda.corpus.generate.finetune_settings import FinetuneSettings
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.methods.finetuned.fitting import fit_finetuned
from tda.detectors.methods.gcn.fitting import GcnInputs, fit_gcn
from tda.detectors.methods.gcn.store import open_node_store
from tda.detectors.methods.settings import BaselineSettings, GcnSettings
from tda.encoder.settings import ExtractionConfig, WindowSettings
from tda.text.passages import PassageSplitter
from tda.workflows.extract.token_states import TokenStatesJob
from tests.detectors.methods.ensemble.corpora import make_trainer
from tests.support import tiny_models
from tests.support.datasets.fit_inputs import make_tokenized_inputs

ENCODER = Path(__file__).with_name("format-1") / "encoder"
TEXTS = [tiny_models.make_article(index, 5, ("human", "machine")[index % 2]) for index in range(48)]
WINDOWS = WindowSettings(48, 1, cleanup=3)
SAVED_STEP_COUNT = 3


@contextmanager
def open_environment(directory, generator):
    """Work in `directory`, with copies of the models whose paths and file times give the same cache keys anywhere."""
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        for name, source in {"encoder": ENCODER, "generator": generator}.items():
            for path in Path(shutil.copytree(source, name)).iterdir():
                os.utime(path, ns=(0, 0))
        patch.setattr("torch.cuda.is_available", lambda: False)
        patch.setattr("torch.cpu.get_capabilities", dict)  # disables bfloat16
        patch.setattr("tda.detectors.methods.gcn.network.LAYER_WIDTHS", (8, 8, 8))  # keeps the checkpoint small
        yield patch


def split_texts(tokenizer):
    texts = tokenizer.tokenize_texts(TEXTS, np.arange(len(TEXTS)) % 2 == 1)
    return map(texts.select_documents, np.split(np.arange(len(TEXTS)), [32]))


def run_finetune(directory, on_step):
    tokenizer = LabelledTextTokenizer("encoder", WINDOWS, "float32")
    settings = BaselineSettings(learning_rates=(1e-9, 0.003), epochs=1)
    result = fit_finetuned(make_tokenized_inputs(tokenizer, *split_texts(tokenizer), settings, directory, on_step))
    return result.detector.weights["classifier.weight"]


def run_gcn(directory, on_step):
    tokenizer = LabelledTextTokenizer("encoder", WINDOWS, "float32", PassageSplitter)
    model = TokenStatesJob("encoder", "float32", WINDOWS).load_model(None, 1)
    nodes = model.process_texts(TEXTS, lambda fraction: None)["windows"]
    with open_node_store(ExtractionConfig.from_json(model.settings["extraction"]), [nodes]) as store:
        arguments = (tokenizer, *split_texts(tokenizer), GcnSettings(epochs=6), directory, on_step)
        result = fit_gcn(make_tokenized_inputs(*arguments, GcnInputs, store=store))
    return result.detector.weights["output.weight"]


def run_ensemble(directory, on_step):
    trainer = make_trainer(directory, "encoder", on_step=lambda message: "step" in message and on_step(message))
    return replace(trainer, settings=replace(trainer.settings, step_count=6)).classifier["window_head.weight"]


def run_generator(directory, on_step):
    articles = [Document(str(index), tiny_models.make_article(index, 10)) for index in range(30)]
    settings = FinetuneSettings("generator", epochs=3, learning_rate=0.02)
    result = finetune_generator(articles, (), settings, str(directory), None, on_step)
    return np.array([result.perplexity_before, result.perplexity_after])


RUNS = {"finetune": run_finetune, "gcn": run_gcn, "ensemble": run_ensemble, "generator": run_generator}


def interrupt_run(name, directory):
    messages = []

    def count_step(message):
        messages.append(message)
        if len(messages) == SAVED_STEP_COUNT:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        RUNS[name](directory, count_step)


def write_fixtures(directory, work_directory):
    generator, expected = tiny_models.save_word_model(directory / "word-model"), {}
    with open_environment(work_directory, generator) as patch:
        patch.setattr("tda.detectors.methods.checkpoint.CHECKPOINT_SECONDS", -1)
        for name, run_training in RUNS.items():
            interrupt_run(name, directory / name)
            messages = []
            values = run_training(
                shutil.copytree(directory / name, work_directory / f"resumed-{name}"), messages.append
            )
            expected[name] = {"remaining_step_count": len(messages), "values": values.ravel().tolist()}
    (directory / "finished-generator").mkdir()
    shutil.copy(work_directory / "resumed-generator/finetune.json", directory / "finished-generator")
    (directory / "expected.json").write_text(f"{json.dumps(expected, indent=1)}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_fixtures(Path(sys.argv[1]).resolve(), Path(temporary))
