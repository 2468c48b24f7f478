import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, GPT2Config

from tda.encoder.device import select_precision
from tda.encoder.models.bert import Encoder
from tda.encoder.models.hub import SHIPPED_ENCODER, download_file, from_pretrained
from tda.encoder.settings import DEFAULT_ENCODER
from tda.errors import TdaError, UsageError
from tda.text.windows import WindowSplitter
from tests.support import tiny_models

CPU = torch.device("cpu")


@pytest.mark.model
@pytest.mark.parametrize("name", [DEFAULT_ENCODER, "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
@torch.inference_mode()
def test_padded_batch_maps_and_states_match_transformers(name):
    encoder = Encoder(name, "float32", CPU)
    reference = from_pretrained(AutoModel, name, attn_implementation="eager")
    texts = [tiny_models.make_text(0), "Short, and sweet."]
    windows, ids = WindowSplitter(encoder.tokenizer, 64).split_texts(texts, 1)
    padding = torch.arange(64) >= torch.from_numpy(windows.tokens)[:, None]
    layers = list(encoder.iter_layer_outputs(torch.from_numpy(ids), padding, encoder.identity.layers, last_states=True))

    assert encoder.max_tokens == 512
    for row, (text, n) in enumerate(zip(texts, windows.tokens, strict=True)):
        unbatched_ids = encoder.tokenizer(text, return_tensors="pt")["input_ids"]
        expected = reference(unbatched_ids, output_attentions=True, output_hidden_states=True)
        pairs = zip(expected.attentions, expected.hidden_states[1:], strict=True)
        for (maps, states, _), (expected_maps, expected_states) in zip(layers, pairs, strict=True):
            torch.testing.assert_close(maps[row, :, :n, :n], expected_maps[0], atol=2e-5, rtol=0)
            torch.testing.assert_close(states[row, :n], expected_states[0], atol=2e-4, rtol=0)


@pytest.mark.model
@torch.inference_mode()
def test_shipped_encoder_equals_the_same_files_loaded_by_transformers():
    for file_name in ("tokenizer_config.json", "vocab.txt"):
        directory = Path(download_file(SHIPPED_ENCODER, file_name)).parent
    encoders = Encoder(SHIPPED_ENCODER, "float32", CPU), Encoder(str(directory), "float32", CPU)
    text = tiny_models.make_text(0) + " Caf\u00e9 [SEP] \u4e2d\u6587 doesn't!"
    ids = [WindowSplitter(encoder.tokenizer, 128).split_texts([text, text[-60:]], 1)[1] for encoder in encoders]
    outputs = [list(encoder.iter_layer_outputs(torch.from_numpy(ids[0]), None, 2, True)) for encoder in encoders]

    assert encoders[0].identity == encoders[1].identity
    assert ids[0].tolist() == ids[1].tolist()
    torch.testing.assert_close(*outputs)


@pytest.mark.model
def test_default_detector_does_not_import_transformers():
    code = "import sys, tda; tda.load_detector().score('A short text.'); assert 'transformers' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@torch.inference_mode()
def test_selected_heads_have_the_maps_and_states_of_a_full_pass(tiny_encoder):
    encoder, ids = Encoder(tiny_encoder, "float32", CPU), torch.arange(5, 45).reshape(2, 20)
    padding, map_heads = torch.arange(20) >= torch.tensor([[20], [13]]), [torch.arange(0), torch.tensor([1])]
    full_pass = encoder.iter_layer_outputs(ids, padding, 2, True)
    selected_pass = encoder.iter_layer_outputs(ids, padding, 2, True, map_heads)
    for expected, output, heads in zip(full_pass, selected_pass, map_heads, strict=True):
        torch.testing.assert_close(output, expected._replace(maps=expected.maps[:, heads]), atol=1e-4, rtol=0)


@torch.inference_mode()
def test_bfloat16_maps_are_close_to_float32(tiny_encoder):
    ids = torch.arange(5, 45)[None]
    exact, rounded = (
        next(Encoder(tiny_encoder, precision, CPU).iter_layer_outputs(ids, None, 1, last_states=False))[0]
        for precision in ("float32", "bfloat16")
    )
    assert rounded.dtype == torch.float32
    assert 0 < (exact - rounded).abs().max() < 0.1


@pytest.mark.parametrize(("flags", "precision"), [({"avx2": True}, "float32"), ({"amx_bf16": True}, "bfloat16")])
def test_precision_depends_on_cpu_capabilities(monkeypatch, flags, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert select_precision(CPU) == precision


def test_identity_depends_on_weights_not_name_or_precision(tiny_encoder, tmp_path):
    identity = Encoder(tiny_encoder, "float32").identity
    assert Encoder(str(shutil.copytree(tiny_encoder, tmp_path / "moved")), "bfloat16").identity == identity
    assert Encoder(tiny_models.save_encoder(tmp_path / "other", seed=1)).identity != identity


@pytest.mark.model
def test_a_cached_model_needs_no_network(monkeypatch):
    Encoder("distilbert/distilbert-base-uncased")
    attempts = []

    def reject_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError

    for name in ("connect", "sendall", "send"):
        monkeypatch.setattr(socket.socket, name, reject_connection)
    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    assert Encoder("distilbert/distilbert-base-uncased").identity.layers == 6
    assert attempts == []


def test_unsupported_architecture_is_rejected(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"\(gpt2\) cannot be the encoder"):
        Encoder(str(tmp_path))


def test_directory_without_tokenizer_is_rejected(tiny_encoder, tmp_path):
    shutil.copytree(tiny_encoder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "vocab*"))
    with pytest.raises(TdaError, match="with its tokenizer"):
        Encoder(str(tmp_path / "bare"))


def test_missing_weights_are_rejected(tiny_encoder, tmp_path):
    config = shutil.copytree(tiny_encoder, tmp_path / "deeper") / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(UsageError, match="lacks 16 of its weights"):
        Encoder(str(config.parent))


@torch.inference_mode()
def test_max_depth_keeps_the_identity_and_the_first_layers(tmp_path):
    name, ids = tiny_models.save_encoder(tmp_path, layers=2), torch.tensor([[2, 5, 6, 3]])
    full, shallow = (Encoder(name, "float32", CPU, max_depth=depth) for depth in (None, 1))
    assert shallow.identity == full.identity
    [expected], [actual] = (encoder.iter_layer_outputs(ids, None, 1, True) for encoder in (full, shallow))
    assert torch.equal(actual.states, expected.states)
    with pytest.raises(AssertionError, match="max_depth"):
        next(shallow.iter_layer_outputs(ids, None, 2, True))
