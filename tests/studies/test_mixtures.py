import numpy as np
import pytest

from tda.studies.shipped import mixtures


def test_left_out_mixtures_exclude_the_tested_sources_and_report_hard_strata_apart(monkeypatch):
    rng, reference_sizes = np.random.default_rng(0), []
    human = {f"{name}: human": rng.normal(0, 1, size) for name, size in (("hart", 200), ("a", 201), ("b", 202))}
    machine = {"hart: chat": rng.normal(8, 1, 203), "binoculars: base": rng.normal(0, 1, 204)}
    estimator_class = mixtures.PrevalenceEstimator

    def build_estimator(human_references, machine_references):
        reference_sizes.append([len(scores) for scores in (*human_references, *machine_references)])
        return estimator_class(human_references, machine_references)

    monkeypatch.setattr(mixtures, "_REPEAT_COUNT", 1)
    monkeypatch.setattr(mixtures, "PrevalenceEstimator", build_estimator)
    figures = mixtures.measure_left_out_mixtures(human, machine)
    assert reference_sizes[:4] == [[201, 202, 204], [201, 202], [202, 204], [200, 202, 203]]
    assert figures["chat models"] == figures["hart: chat"]
    assert figures["chat models"]["mixtures"] == 12
    assert figures["chat models"]["mean_error"] < 0.04
    assert figures["binoculars: base"]["bias"] == pytest.approx(-0.1875, abs=0.02)
