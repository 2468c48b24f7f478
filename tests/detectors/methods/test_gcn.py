from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import tda
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.file import save_detector
from tda.detectors.methods.gcn import fitting
from tda.detectors.methods.gcn.graphs import join_graphs
from tda.detectors.methods.gcn.network import GcnNetwork
from tda.detectors.methods.gcn.store import open_node_store
from tda.detectors.methods.settings import GcnSettings
from tda.encoder.models.bert import Encoder
from tda.encoder.models.token_states import compute_token_nodes, make_node_dtype
from tda.encoder.settings import ExtractionConfig, WindowSettings
from tda.text.passages import PassageSplitter
from tda.workflows.extract.token_states import TokenStatesJob
from tests.support import tiny_models
from tests.support.datasets.fit_inputs import make_tokenized_inputs

WINDOWS = WindowSettings(128)
LABELS = ("human", "machine")
TEXTS = [tiny_models.make_article(index, 5 + 5 * (index % 3 == 0), LABELS[index % 2]) for index in range(60)]
CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture(scope="module")
def text_tokenizer(tiny_encoder):
    return LabelledTextTokenizer(tiny_encoder, WINDOWS, "float32", PassageSplitter)


@pytest.fixture(scope="module")
def store(tiny_encoder):
    model = TokenStatesJob(tiny_encoder, "float32", WINDOWS).load_model(None, 1)
    table = model.process_texts(["", *TEXTS], lambda fraction: None)
    with open_node_store(ExtractionConfig.from_json(model.settings["extraction"]), [table["windows"]]) as opened:
        yield opened


def fit_gcn(store, text_tokenizer, train, validation, work_directory, on_step=lambda step: None, **settings):
    arguments = (text_tokenizer, train, validation, GcnSettings(**settings), work_directory, on_step)
    return fitting.fit_gcn(make_tokenized_inputs(*arguments, fitting.GcnInputs, store=store)).detector


def build_adjacency_matrix(windows, uses_attention_edges):
    graphs = join_graphs(windows, uses_attention_edges, CPU)
    matrix = np.zeros((len(graphs.states),) * 2)
    np.add.at(matrix, tuple(graphs.edges.numpy()), graphs.weights.numpy())
    return matrix


def test_window_is_five_sentences_with_separator_ids(tiny_encoder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_encoder)
    passages = [tiny_models.make_article(index) for index in range(4)]
    text = "  " + "\n\n".join([*passages, "The end."])
    windows, ids = PassageSplitter(tokenizer, 128).split_texts([text, "We swam [SEP]. The river ran.", " "], 0)

    assert windows.offsets.tolist() == [0, 4, 5, 5]
    assert [text[start:end] for start, end in zip(windows.starts[:4], windows.ends[:4], strict=True)] == passages
    assert (ids == tokenizer.sep_token_id).sum(1).tolist() == [5, 5, 5, 5, 2]
    assert tokenizer.convert_ids_to_tokens(ids[4, :15]) == (
        "[CLS] we swam [ s ##e ##p ] . [SEP] the river ran . [SEP]".split()  # noqa: SIM905
    )
    assert PassageSplitter(tokenizer, 128).split_texts([text], 2)[0].passages == [passages[0], passages[2]]
    short, _ = PassageSplitter(tokenizer, 13).split_texts([passages[0]], 1)
    assert (short.tokens[0], short.passages[0].split()) == (13, passages[0].split()[:9])


def test_nodes_hold_last_layer_states_and_top_attended_tokens(tiny_encoder, text_tokenizer):
    tokens = text_tokenizer.tokenize_texts(
        [tiny_models.make_article(0, 2), tiny_models.make_article(1), "River"], np.zeros(3, bool)
    ).tokens
    nodes, _, single_word = compute_token_nodes(Encoder(tiny_encoder, "float32"), tokens)
    ids = torch.tensor(tokens.ids[:1, : len(nodes)], dtype=torch.long)
    with torch.no_grad():
        reference_output = AutoModel.from_pretrained(tiny_encoder, attn_implementation="eager")(
            ids, output_attentions=True
        )
    np.testing.assert_allclose(nodes["state"], reference_output.last_hidden_state[0], atol=4e-3)
    assert np.flatnonzero(nodes["separator"]).tolist() == [9, 18]

    attention = torch.cat(reference_output.attentions).sum((0, 1)).fill_diagonal_(0)
    attention[:, [0, 9, 18]] = 0
    top = attention.topk(4)
    assert nodes["attended"].tolist() == top.indices.tolist()
    np.testing.assert_allclose(nodes["attention"], top.values / top.values.sum(1, keepdim=True), atol=1e-3)
    assert build_adjacency_matrix([single_word, single_word], True)[3:].tolist() == [
        [0, 0, 0, 0, 3, 0],
        [0, 0, 0, 3, 0, 3],
        [0, 0, 0, 0, 3, 0],
    ]


def test_sequence_edges_link_the_next_two_tokens_but_no_separator():
    first, second = np.zeros(5, make_node_dtype(8)), np.zeros(2, make_node_dtype(8))
    first["separator"][2] = 1
    edges = np.array([[0, 1, 0, 0, 0], [1, 0, 0, 2, 0], [0, 0, 0, 0, 0], [0, 2, 0, 0, 1], [0, 0, 0, 1, 0]])
    adjacency_matrix = build_adjacency_matrix([first, second], False)
    assert adjacency_matrix[:5].tolist() == np.pad(edges, ((0, 0), (0, 2))).tolist()


def compute_dense_log_odds(weights, nodes, adjacency_matrix):
    """Reference implementation: one window, with its graph as a dense matrix."""
    scale = (adjacency_matrix.sum(1) + 1) ** -0.5
    states = nodes["state"].astype(float)
    for layer in ("convolutions.0", "convolutions.1", "convolutions.2"):
        mixed = (scale[:, None] * (adjacency_matrix + np.eye(len(nodes))) * scale) @ states
        states = np.maximum(mixed @ weights[f"{layer}.lin.weight"].T + weights[f"{layer}.bias"], 0)
    assert states.shape == (len(nodes), 128)
    human, machine = weights["output.weight"] @ states.mean(0) + weights["output.bias"]
    return machine - human


@pytest.mark.parametrize("uses_attention_edges", [False, True])
def test_network_matches_dense_reference(store, text_tokenizer, uses_attention_edges):
    tokens = text_tokenizer.tokenize_texts(TEXTS[:10], np.zeros(10, bool)).tokens
    windows = [store.get_windows(tokens)[index] for index in range(len(tokens.ids))]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = GcnNetwork(16, uses_attention_edges).eval()
        for convolution in network.convolutions:
            torch.nn.init.normal_(convolution.bias, std=0.1)
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    expected = [
        compute_dense_log_odds(weights, nodes, build_adjacency_matrix([nodes], uses_attention_edges))
        for nodes in windows
    ]
    assert network.compute_log_odds(windows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("edges", ["sequence", "attention"])
def test_saved_detector_matches_scores_from_stored_states(store, text_tokenizer, tmp_path, edges):
    texts = text_tokenizer.tokenize_texts(TEXTS, np.arange(len(TEXTS)) % 2 == 1)
    train, validation, test = map(texts.select_documents, np.split(np.arange(60), [40, 50]))
    detector = fit_gcn(store, text_tokenizer, train, validation, tmp_path, epochs=15, edges=edges)
    stored_scores = fitting.score_stored_nodes(detector, store, test)
    save_detector(detector, tmp_path / "saved")
    loaded = tda.load_detector(tmp_path / "saved")
    reader = loaded.load_reader(WINDOWS, None, "float32")
    np.testing.assert_allclose(reader.extract_features(TEXTS[50:], 4)[1][:, 0], stored_scores, atol=0.01)
    assert np.mean((np.asarray(loaded.score(TEXTS[50:])["score"]) > 0) == [False, True] * 5) >= 0.9
    assert (loaded.uses_attention_edges, loaded.weights_hash) == (edges == "attention", detector.weights_hash)


def test_training_stops_early_keeps_the_best_epoch_and_resumes(store, text_tokenizer, tmp_path, monkeypatch):
    texts = text_tokenizer.tokenize_texts(TEXTS, np.arange(len(TEXTS)) % 2 == 1)
    train, validation = texts.select_documents(np.arange(40)), texts.select_documents(np.arange(40, 60))
    validation = replace(
        validation, machine=validation.machine ^ (np.arange(20) < 4)
    )  # so confidence raises the loss again

    def run_training(directory_name, on_step):
        return fit_gcn(store, text_tokenizer, train, validation, tmp_path / directory_name, on_step)

    def raise_at_third_epoch(step):
        if step.startswith("epoch 3,"):
            raise KeyboardInterrupt

    uninterrupted = run_training("whole", lambda step: None)
    losses = uninterrupted.curves["validation_loss"]
    assert len(losses) == np.argmin(losses) + 1 + fitting.PATIENCE < 100
    assert fitting._evaluate_scores(fitting.score_stored_nodes(uninterrupted, store, validation), validation)[
        0
    ] == pytest.approx(min(losses))

    monkeypatch.setattr("tda.detectors.methods.checkpoint.CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        run_training("cut", raise_at_third_epoch)
    steps = []
    assert run_training("cut", steps.append).weights_hash == uninterrupted.weights_hash
    assert len(steps) == len(losses) - 3
