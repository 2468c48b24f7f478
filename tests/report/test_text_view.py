from types import SimpleNamespace

import numpy as np

from tda.report.explanation.text_view import TextSegment, split_segments
from tda.report.explanation.verdict import describe_spans


def make_scored_text(length, window_ranges, span_ranges):
    starts, ends = np.transpose(window_ranges)
    verdict = SimpleNamespace(
        spans=[{"start": start, "end": end} for start, end in span_ranges],
        machine_fraction=sum(end - start for start, end in span_ranges) / length,
    )
    searched = SimpleNamespace(windows=SimpleNamespace(starts=starts, ends=ends))
    return SimpleNamespace(text="a" * length, verdict=verdict, searched=searched, is_fully_searched=True)


def test_unscored_range_is_omitted_when_spans_extend_into_it():
    scored_text = make_scored_text(10_000, [(0, 100), (9900, 10_000)], [(40, 110), (9880, 10_000)])
    assert split_segments(scored_text) == [
        TextSegment("a" * 40),
        TextSegment("a" * 70, span_number=1),
        TextSegment("", omitted_count=9770),
        TextSegment("a" * 120, span_number=2),
    ]


def test_small_machine_fraction_is_not_rounded_to_zero():
    scored_text = make_scored_text(100_000, [(0, 100_000)], [(0, 300)])
    assert describe_spans(scored_text) == "Machine spans: 1, with 0.30% of the text."
