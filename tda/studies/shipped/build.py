"""Build the shipped detectors and the figures of their model card from public data. Every long step resumes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tda.detectors.detector import Detector
from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.ensemble.crops import CropMix
from tda.detectors.methods.ensemble.finetuning import UpdateRule
from tda.detectors.methods.ensemble.trainer import SIGNALS_BY_METHOD, RecipeSettings
from tda.encoder.settings import INT8, ROBERTA_DETECTOR
from tda.io.storage import get_storage
from tda.studies.shipped import mixtures, robustness, spliced
from tda.studies.shipped.continuations import generate_continuations
from tda.studies.shipped.corpus import build_corpus, split_sources
from tda.studies.shipped.measure import HUMAN, Figures, ScoredSample, get_strata, sample_strata
from tda.studies.shipped.peers import score_with_roberta
from tda.studies.shipped.rounds import TrainingRound
from tda.studies.shipped.samples import generate_samples
from tda.studies.shipped.sources import read_labelled_rows, read_public_domain_rows, read_rows
from tda.studies.shipped.unseen import read_test_sets, scan_sample
from tda.workflows.extract.job import ExtractOptions
from tda.workflows.train.ensemble import make_recipe_settings
from tda.workflows.train.labelled import JobRunner

# The first round and the left-out round train without these, so that the latter can be measured on them.
LEFT_OUT_SOURCES = ("arena-hard", "binoculars", "cheat", "ellipse", "ghostbuster", "hart", "medquad", "reddit")
_FIRST_STEP_COUNT, _FIRST_SAMPLE_FRACTION = 1600, 0.6
_HARD_CROP_MIX = CropMix(splice_probability=0.35, hard_positive_boost=4)
_MUON_CHANGES = {
    "crop_mix": _HARD_CROP_MIX,
    "learning_rate": 2.5e-4,
    "update_rule": UpdateRule("muon", batch_count=8),
    "scoring_precision": INT8,
}
# The fields of `RecipeSettings` that each later round changes.
_LATER_ROUND_CHANGES: tuple[dict[str, Any], ...] = (
    {"step_count": 2400},
    {"step_count": 4000, "crop_seed": 1},
    {"step_count": 2400, "crop_seed": 2, "crop_mix": _HARD_CROP_MIX, "learning_rate": 1e-4},
    _MUON_CHANGES | {"step_count": 2500, "crop_seed": 3},
)
# These two rounds also train on the generated continuations.
_LAST_ROUND_CHANGES = _MUON_CHANGES | {"step_count": 1500, "crop_seed": 4, "learning_rate": 2e-4}
_LEFT_OUT_ROUND_CHANGES = _MUON_CHANGES | {
    "step_count": 1000,
    "crop_seed": 5,
    "sample_fraction": _FIRST_SAMPLE_FRACTION,
}
_SIGNALS_BY_NAME = SIGNALS_BY_METHOD | {"thorough": (*SIGNALS_BY_METHOD["thorough"], "external")}
_PROMPT_FILES = ("webtext-human", "c4-realnews")
_ABLATIONS = (("topology",), ("encoder",), ("encoder", "topology"), ("encoder", "ngram"))
# Texts of each stratum. The smaller samples are for `thorough` and the RoBERTa detector, which cost ten times as much.
_LEFT_OUT_COUNT, _SMALL_LEFT_OUT_COUNT = 200, 40
_TEST_COUNT, _SMALL_TEST_COUNT = 600, 100
_HELD_OUT_COUNT, _ROBUSTNESS_COUNT, _EARLY_EXIT_COUNT = 60, 40, 200


@dataclass(frozen=True)
class BuildPaths:
    """Local directories. `out` gets the detectors, and `work` the cached stages and `figures.json`."""

    data: Path
    nltk_data: Path
    work: Path
    out: Path


@dataclass(eq=False)
class ShippedDetectorBuild:
    paths: BuildPaths
    run: JobRunner
    on_step: Callable[[str], None]

    def run_all(self) -> Path:
        """Write the detectors, and return the path of their figures."""
        for method in SIGNALS_BY_METHOD:
            self.write_detector(method)
        figures = {method: self.measure_method(method) for method in SIGNALS_BY_METHOD}
        figures |= {
            "ablation": self.measure_ablations(),
            "roberta": self.measure_roberta(),
            "spans": self.measure_spans(),
            "early_exit": self.measure_early_exit(),
        }
        path = self.paths.work / "figures.json"
        get_storage(str(path)).write(str(path), json.dumps(figures, indent=1).encode())
        return path

    @cached_property
    def corpus(self) -> pa.Table:
        paths = self.paths
        self.on_step("reading the corpus")
        prompts = [row for name in _PROMPT_FILES for row in read_rows(paths.data / f"{name}.jsonl.gz")]
        rows = [*read_labelled_rows(paths.data), *read_public_domain_rows(paths.nltk_data)]
        samples = generate_samples(prompts, paths.work / "generated", self.on_step)
        return build_corpus([*rows, *(row | {"file": "generated", "source": "generated"} for row in samples)])

    @cached_property
    def extended_corpus(self) -> pa.Table:
        """`corpus` and continuations of its human texts. No left-out source gives a prompt."""
        prompt_rows = split_sources(self.corpus, LEFT_OUT_SOURCES)[0]
        continuations = generate_continuations(prompt_rows, self.paths.work / "generated", self.on_step)
        return pa.concat_tables([self.corpus, continuations])

    @cached_property
    def first_round(self) -> TrainingRound:
        settings = replace(self._settings, step_count=_FIRST_STEP_COUNT, sample_fraction=_FIRST_SAMPLE_FRACTION)
        return TrainingRound(split_sources(self.corpus, LEFT_OUT_SOURCES)[0], settings, self._cache, self.on_step)

    @cached_property
    def left_out_round(self) -> TrainingRound:
        """A short run of the recipe, which continues the first round and never reads `LEFT_OUT_SOURCES`."""
        corpus = split_sources(self.extended_corpus, LEFT_OUT_SOURCES)[0]
        return self._continue_round(self.first_round, corpus, _LEFT_OUT_ROUND_CHANGES)

    @cached_property
    def rounds(self) -> list[TrainingRound]:
        """The rounds in order. Each continues from the classifier of the one before it, and the last is shipped."""
        rounds = [self.first_round]
        for changes in _LATER_ROUND_CHANGES:
            rounds.append(self._continue_round(rounds[-1], self.corpus, changes))
        return [*rounds, self._continue_round(rounds[-1], self.extended_corpus, _LAST_ROUND_CHANGES)]

    def write_detector(self, method: str) -> None:
        detector = self.rounds[-1].get_detector(_SIGNALS_BY_NAME[method])
        assert detector.calibration
        sample = self.score_left_out(method)
        human, machine = sample.get_score_pools()
        calibration = replace(
            detector.calibration, left_out=sample.get_left_out_sources(), human_sources=human, machine_sources=machine
        )
        save_detector(replace(detector, calibration=calibration), self.paths.out / method, share_weights=True)

    def score_left_out(self, method: str) -> ScoredSample:
        """Score `LEFT_OUT_SOURCES` with the left-out round's detector."""
        sample = self.sample_left_out(is_small=method == "thorough")
        detector = self.left_out_round.get_detector(_SIGNALS_BY_NAME[method])
        assert detector.calibration
        scores, token_counts = self.left_out_round.score_texts(detector, sample["text"].to_pylist())
        p_values = detector.calibration.compute_p_values(scores, token_counts)
        return ScoredSample(sample, scores, np.where(np.isnan(scores), np.float32("nan"), p_values))

    def sample_left_out(self, is_small: bool) -> pa.Table:
        return sample_strata(self._left_out_rows, _SMALL_LEFT_OUT_COUNT if is_small else _LEFT_OUT_COUNT)

    def sample_test_sets(self, is_small: bool) -> pa.Table:
        return sample_strata(self._test_sets, _SMALL_TEST_COUNT if is_small else _TEST_COUNT)

    def scan_test_sets(self, method: str) -> ScoredSample:
        """Scan a sample of the test sets with the written detector. A second call reuses the stored scan."""
        sample = self.sample_test_sets(is_small=method == "thorough")
        return scan_sample(sample, self.paths.out / method, self.paths.work / "test", self.run)

    def measure_prevalence(self, method: str) -> Figures:
        """Return the errors of the written detector's prevalence estimate, on left-out sources and on the test sets."""
        calibration = load_detector(self.paths.out / method).calibration
        assert calibration
        return {
            "left_out": mixtures.measure_left_out_mixtures(calibration.human_sources, calibration.machine_sources),
            "test": mixtures.measure_test_mixtures(calibration, *self.scan_test_sets(method).get_score_pools()),
        }

    def measure_method(self, method: str) -> Figures:
        """Return the figures of the left-out round's detector on its sources, and of the shipped one on others."""
        directory, is_small = self.paths.out / method, method == "thorough"
        figures = {
            "left_out": _summarize_sample(self.score_left_out(method), self.sample_left_out(is_small=True)),
            "test": _summarize_sample(self.scan_test_sets(method), self.sample_test_sets(is_small=True)),
            "robustness": self._measure_robustness(load_detector(directory), is_small),
            "prevalence": self.measure_prevalence(method),
        }
        if not is_small:
            rows = self.corpus.filter((pc.field("split") == "test") & (pc.field("label") != HUMAN))
            held_out = scan_sample(
                sample_strata(rows, _HELD_OUT_COUNT), directory, self.paths.work / "held-out", self.run
            )
            figures["held_out"] = held_out.summarize_flags()
        return figures

    def measure_ablations(self) -> Figures:
        """Return how the left-out round's detectors with fewer signals rank the left-out sources."""
        sample, figures = self.sample_left_out(is_small=False), {}
        for signals in _ABLATIONS:
            detector = self.left_out_round.trainer.fit_detector(signals, min_tokens=0)
            scores, _ = self.left_out_round.score_texts(detector, sample["text"].to_pylist())
            figures[" + ".join(signals)] = ScoredSample(sample, scores, scores).summarize_ranking()
        return figures

    def measure_spans(self) -> Figures:
        """Return the span figures of the left-out round on its sources, and of the written `default` on others."""
        self.on_step("measuring spans")
        left_out, shipped = (
            self.left_out_round.get_detector(SIGNALS_BY_METHOD["default"]),
            load_detector(self.paths.out / "default"),
        )
        return {
            "left_out": spliced.measure_spliced(left_out, self._left_out_rows, spliced.LEFT_OUT_PAIRS),
            "test": spliced.measure_spliced(shipped, self._test_sets, spliced.TEST_PAIRS),
            "hard_test": spliced.measure_spliced(shipped, self._test_sets, spliced.HARD_TEST_PAIRS),
            **{
                name: spliced.measure_continuations(shipped, self.paths.data / f"{name}.jsonl.gz")
                for name in ("roft", "seqxgpt")
            },
        }

    def measure_early_exit(self) -> Figures:
        """Return what the written `default` loses by its early exit, on the test sets and on spliced documents."""
        self.on_step("measuring the early exit")
        sample, detector = sample_strata(self._test_sets, _EARLY_EXIT_COUNT), load_detector(self.paths.out / "default")
        strata = get_strata(sample)
        texts_by_name = {name: sample["text"].filter(strata == name).to_pylist() for name in np.unique(strata)}
        documents, _ = spliced.build_documents(self._test_sets, spliced.TEST_PAIRS)
        texts_by_name["spliced"] = [document.text for document in chain.from_iterable(documents.values())]
        return {name: robustness.count_early_exit_losses(detector, texts) for name, texts in texts_by_name.items()}

    def measure_roberta(self) -> Figures:
        sample = self.sample_test_sets(is_small=True)
        scores = score_with_roberta(sample["text"].to_pylist(), self.paths.work / "roberta.json", self.on_step)
        return ScoredSample(sample, scores, scores).summarize_ranking()

    @cached_property
    def _left_out_rows(self) -> pa.Table:
        # Settings were chosen on the other splits of these sources.
        return split_sources(self.corpus, LEFT_OUT_SOURCES)[1].filter(pc.field("split") == "train")

    @cached_property
    def _test_sets(self) -> pa.Table:
        return read_test_sets(self.paths.data, self.corpus)

    @property
    def _settings(self) -> RecipeSettings:
        return make_recipe_settings("thorough", ExtractOptions(external_classifier=ROBERTA_DETECTOR))

    @property
    def _cache(self) -> StageCache:
        return StageCache(str(self.paths.work / "stages"))

    def _continue_round(self, previous: TrainingRound, corpus: pa.Table, changes: dict[str, Any]) -> TrainingRound:
        settings = replace(self._settings, **changes)
        return TrainingRound(corpus, settings, self._cache, self.on_step, previous.get_classifier)

    def _measure_robustness(self, detector: Detector, is_small: bool) -> Figures:
        self.on_step("changing the formatting, prompts and precision")
        sample = sample_strata(self._test_sets, _ROBUSTNESS_COUNT)
        texts, reader = sample["text"].to_pylist(), detector.load_reader(detector.extraction.windows, None)
        figures: Figures = {"texts": len(texts), "flips": robustness.count_format_flips(detector, reader, texts)}
        if not is_small:
            mirage = sample_strata(self._test_sets.filter(pc.field("source") == "mirage"), _SMALL_TEST_COUNT)
            machine, human = (
                mirage.filter(pc.field("label") == label)["text"].to_pylist() for label in ("machine", HUMAN)
            )
            figures["flagged"] = robustness.count_flags_after_prompts(detector, reader, machine, human)
            float32_reader = detector.load_reader(detector.extraction.windows, None, "float32")
            flags = (robustness.flag_texts(detector, extractor, texts) for extractor in (reader, float32_reader))
            figures["flips"]["float32"] = int(np.not_equal(*flags).sum())
        return figures


def _summarize_sample(sample: ScoredSample, small_sample: pa.Table) -> Figures:
    rankings = {
        "ranking": sample.summarize_ranking(),
        "small_ranking": sample.select_rows(small_sample).summarize_ranking(),
    }
    return sample.summarize_flags() | rankings
