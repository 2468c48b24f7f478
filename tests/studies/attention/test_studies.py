"""Run each study from the command line at a tiny size. They share an output directory and an embedded Ray cluster."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from sklearn.metrics import roc_auc_score

import tda
from tda.cli import main
from tda.corpus.generate.generator import TextGenerator
from tda.detectors.data.rows import compute_key
from tda.studies.attention.samples import DECODINGS
from tda.studies.attention.settings import METHOD_TITLES
from tda.text.cleanup import hash_text
from tests.support import tiny_models
from tests.support.cli_runner import run_commands

pytestmark = pytest.mark.ray


def make_rows(indices, label, **fields):
    return [
        {"text": tiny_models.make_text(n, label, 30 if n % 4 == 0 else 126), "label": label, **fields} for n in indices
    ]


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_task_file(path, get_label, get_text_arguments):
    lines = (
        f"{part}\t{get_label(n)}\t{' '.join(tiny_models.make_text(n, *get_text_arguments(n)).split()[:-1])}\n"
        for n, part in enumerate(["tr"] * 120 + ["va"] * 30 + ["te"] * 30)
    )
    path.write_text("".join(lines))


@pytest.fixture(scope="module")
def study_outputs(tmp_path_factory, tiny_masked_encoder, tiny_encoder, tiny_language_model):
    directory = tmp_path_factory.mktemp("studies")
    # The generator "mimic" uses the human vocabulary, so no method can distinguish its texts.
    mimics = [row | {"label": "machine", "generator": "mimic"} for row in make_rows(range(700, 740), "human")]
    test = make_rows(range(500, 521), "human") + make_rows(range(500, 520), "machine")
    labelled = make_rows(range(60), "human") + make_rows(range(60), "machine", decoding="pure")
    labelled += [row | {"decoding": "top-k 40"} for row in mimics]
    (directory / "tasks").mkdir()
    write_task_file(directory / "tasks/sentence_length.txt", lambda n: n % 3, lambda n: ("human", 6 + 8 * (n % 3)))
    write_task_file(directory / "tasks/style.txt", lambda n: n % 2, lambda n: (("human", "machine")[n % 2], 20))

    shared = ["--encoder", tiny_masked_encoder, "--out", directory / "out"]
    texts = [write_jsonl(directory / "labelled.jsonl", labelled), *shared]
    splits = [*texts, "--decoding", "pure", "--test", write_jsonl(directory / "test.jsonl", test), "--sizes", "50,10,1"]
    unseen = [
        "--unseen",
        write_jsonl(directory / "unseen.jsonl", mimics + make_rows(range(900, 930), "human")),
        "--unseen-models",
        tiny_language_model,
    ]
    commands = [
        ["detection", *splits, "--name", "a|b", "--learning-rates", "0.01", "--epochs", "3", "--timed-texts", "2"],
        ["detection", *splits, "--name", "again", "--methods", "slor,all", "--timed-texts", "0"],
        ["h0", *splits, "--timed-texts", "2"],
        ["generators", *splits, *unseen, "--unseen-texts", "20", "--methods", "graph,all"],
        ["encoders", *splits, "--encoders", f"{tiny_masked_encoder},{tiny_encoder}", "--methods", "all"],
        ["decoding", *texts, "--sample-sizes", "25,5,10", "--methods", "all"],
        ["slor", *splits, "--texts", "12", "--window-tokens", "32"],
        ["probing", directory / "tasks", *shared, "--cpus", "1"],
    ]
    logs = run_commands(*(["study", *command] for command in commands))
    names = {command[0] for command in commands}
    results = {name: json.loads((directory / "out" / f"{name}.json").read_text()) for name in names}
    return SimpleNamespace(out=directory / "out", test=test, logs=logs, names=names, **results)


def test_every_study_writes_table_and_plot(study_outputs):
    for name in study_outputs.names:
        assert (study_outputs.out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert "| ---" in (study_outputs.out / f"{name}.md").read_text()
    first = study_outputs.detection["a|b"]["methods"]["graph"]["accuracy"]
    [line] = [
        line for line in (study_outputs.out / "detection.md").read_text().splitlines() if "Graph features" in line
    ]
    assert f"| {100 * first:.1f} (" in line


@pytest.mark.parametrize("method", METHOD_TITLES)
def test_detection_metrics_match_saved_detector_on_test_rows(study_outputs, method):
    metrics = study_outputs.detection["a|b"]["methods"][method]
    scores = (
        tda.load_detector(metrics["detector"]).score([row["text"] for row in study_outputs.test])["score"].to_numpy()
    )
    is_machine = np.array([row["label"] == "machine" for row in study_outputs.test])
    assert (metrics["human"], metrics["machine"]) == (21, 20)
    assert metrics["accuracy"] == pytest.approx(((scores > 0) == is_machine).mean(), abs=0.03)
    assert metrics["auroc"] == pytest.approx(roc_auc_score(is_machine, scores), abs=0.02)
    assert metrics["accuracy"] > (0.5 if method == "slor" else 0.7)
    assert metrics["milliseconds_per_text"] > 0


def test_methods_use_expected_column_counts(study_outputs):
    widths = {"cls": 16, "graph": 4 * 36, "barcode": 4 * 19, "pattern": 4 * 8, "pattern01": 4 * 48, "all": 4 * 63}
    methods = study_outputs.detection["a|b"]["methods"]
    assert {name: len(tda.load_detector(methods[name]["detector"]).columns) for name in widths} == widths


def test_second_study_of_same_texts_reuses_cache(study_outputs):
    assert "loading the model" in study_outputs.logs[0]
    assert "loading the model" not in study_outputs.logs[1] + study_outputs.logs[2]
    first, second = (study_outputs.detection[name]["methods"] for name in ("a|b", "again"))
    assert [second[name]["auroc"] for name in second] == [first["slor"]["auroc"], first["all"]["auroc"]]


def test_detection_refuses_to_overwrite_results_of_other_texts(study_outputs, tiny_masked_encoder):
    before = (study_outputs.out / "detection.json").read_bytes()
    arguments = [
        study_outputs.out.parent / "test.jsonl",
        "--name",
        "again",
        "--encoder",
        tiny_masked_encoder,
        "--out",
        study_outputs.out,
    ]
    result = CliRunner().invoke(main, ["study", "detection", *map(str, arguments)])
    assert (result.exit_code, "another --name" in result.output) == (2, True)
    assert (study_outputs.out / "detection.json").read_bytes() == before


def test_generator_study_fails_on_missing_model(tmp_path):
    texts = write_jsonl(tmp_path / "texts.jsonl", make_rows(range(4), "human"))
    arguments = [texts, "--unseen-models", tmp_path / "gone", "--out", tmp_path / "out"]
    result = CliRunner().invoke(main, ["study", "generators", *map(str, arguments)])
    assert result.exit_code
    assert f"no model directory {tmp_path / 'gone'}" in result.output


def test_h0_study_selects_head_on_validation_and_reports_distribution(study_outputs, tiny_masked_encoder):
    full = [row for row in study_outputs.test if len(row["text"].split()) > 100]
    transformer = tda.TopologicalFeatures(tiny_masked_encoder, families="barcode", max_windows=1)
    best_head = study_outputs.h0["one_head"]["full_windows"]["chosen"]
    column = transformer.get_feature_names_out().tolist().index(f"{best_head['head']}.h0_sum")
    sums = transformer.transform([row["text"] for row in full])[:, column]
    head = study_outputs.h0["heads"][best_head["head"]]
    is_machine = np.array([row["label"] == "machine" for row in full])
    assert best_head["rows"] == len(full)
    assert best_head["auroc"] == pytest.approx(roc_auc_score(is_machine, sums * np.sign(head["shift"])), abs=0.02)
    assert head["human"][0] < np.median(sums[~is_machine]) < head["human"][-1]
    ablation = study_outputs.h0["ablation"]
    assert ablation["accuracy_lost"][0] == pytest.approx(ablation["all"]["accuracy"] - ablation["cheap"]["accuracy"])


def test_generator_study_balances_test_sets(study_outputs):
    tests, metrics = study_outputs.generators["tests"], study_outputs.generators["methods"]["all"]
    assert tests["mimic"] == {"human": 20, "machine": 20}
    assert len(tests) == 3
    assert metrics["as in training"]["accuracy"] == study_outputs.detection["a|b"]["methods"]["all"]["accuracy"]
    assert metrics["mimic"]["accuracy"] < 0.65


def test_pipeline_samples_match_text_generator(study_outputs, tiny_language_model):
    [shards] = study_outputs.out.glob("work/texts-*/made/texts")
    samples = {row["id"]: row["text"] for row in pq.read_table(shards).to_pylist()}
    generator, pure = TextGenerator(tiny_language_model), DECODINGS["pure"]
    expected = generator.sample_texts(["0", "7"], replace(pure, seed=compute_key(Path(tiny_language_model).name)))
    assert (
        generator.sample_texts(["0"], pure)[0][:8] != expected[0][:8]
    )  # an unseen model shares no noise with training
    assert [samples[hash_text(key)] for key in ("0", "7")] == expected
    assert len(set(samples.values())) > 20


def test_encoder_study_uses_same_texts_for_all_encoders(study_outputs):
    first, second = (by_method["all"] for by_method in study_outputs.encoders["encoders"].values())
    assert first["rows"] == second["rows"] == 40
    assert min(first["accuracy"], second["accuracy"]) > 0.85


def test_decoding_study_tests_on_every_decoding(study_outputs):
    trained = study_outputs.decoding["methods"]["all"]["pure"]
    assert trained["pure"]["accuracy"] > 0.85
    assert trained["top-k 40"]["accuracy"] < 0.7


def test_slor_estimate_approximates_exact_slor(study_outputs):
    exact, estimated = np.array(study_outputs.slor["exact"]), np.array(study_outputs.slor["estimated"])
    assert len(exact) == 12
    assert 0 < np.abs(exact - estimated).max() < 1
    assert study_outputs.slor["pearson"] == pytest.approx(np.corrcoef(exact, estimated)[0, 1])


def test_probes_predict_length_from_barcodes_and_style_from_outputs(study_outputs):
    length, style = (study_outputs.probing["tasks"][name] for name in ("sentence_length", "style"))
    assert (length["majority"], length["length_alone"]) == (pytest.approx(1 / 3), 1)
    assert length["barcode"]["accuracy"] > 0.95
    assert (style["majority"], style["length_alone"]) == (0.5, 0.5)
    assert style["heads"]["accuracy"] > 0.7
    layer, head = map(int, style["heads"]["head"][1:].split("H"))
    assert style["heads"]["by_head"][layer][head] == style["heads"]["accuracy"]
