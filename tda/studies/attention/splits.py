"""Truncate texts to their first window, and split them with balanced classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tda.detectors.data.rows import compute_key
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.pipeline.state.fingerprint import hash_json
from tda.studies.attention.samples import StudySample
from tda.studies.attention.settings import FIRST_WINDOW, SplitSizes
from tda.text.cleanup import hash_text

_BATCH_TEXTS = 2048


@dataclass(frozen=True)
class StudySplits:
    """Each sampled split is a shuffled sequence of (human, machine) pairs, so its prefixes are balanced too."""

    train: list[StudySample]
    validation: list[StudySample]
    test: list[StudySample]

    @property
    def samples(self) -> list[StudySample]:
        return [*self.train, *self.validation, *self.test]

    def to_json(self) -> dict[str, object]:
        origin_counts = Counter(
            f"{sample.generator or 'unnamed'}, {sample.decoding}" for sample in self.samples if sample.is_machine
        )
        return {
            "hash": hash_json([[(sample.text, sample.is_machine) for sample in part] for part in vars(self).values()]),
            "sizes": {name: count_classes(part) for name, part in vars(self).items()},
            "machine_texts": dict(sorted(origin_counts.items())),
        }

    def __str__(self) -> str:
        return ", ".join(
            "{} {human:,} human and {machine:,} machine".format(name, **count_classes(part))
            for name, part in vars(self).items()
        )


def count_classes(samples: Sequence[StudySample]) -> dict[str, int]:
    return {
        "human": sum(not sample.is_machine for sample in samples),
        "machine": sum(sample.is_machine for sample in samples),
    }


def get_texts(samples: Iterable[StudySample]) -> list[str]:
    return [sample.text for sample in samples]


def get_labels(samples: Iterable[StudySample]) -> np.ndarray:
    """Return bool [samples], true for machine texts."""
    return np.array([sample.is_machine for sample in samples], bool)


def truncate_to_first_window(
    samples: Sequence[StudySample], text_tokenizer: LabelledTextTokenizer
) -> list[StudySample]:
    """Truncate each sample at the end of its first window. Samples without a window are dropped."""
    truncated = []
    for start in range(0, len(samples), _BATCH_TEXTS):
        batch = samples[start : start + _BATCH_TEXTS]
        windows = text_tokenizer.tokenize_texts(get_texts(batch), get_labels(batch)).windows
        nonempty = (batch[index] for index in np.flatnonzero(np.diff(windows.offsets)).tolist())
        truncated += [
            replace(sample, text=sample.text[:end], token_count=tokens)
            for sample, end, tokens in zip(nonempty, windows.ends.tolist(), windows.tokens.tolist(), strict=True)
        ]
    return truncated


def remove_overlap(samples: Iterable[StudySample], others: Iterable[StudySample]) -> list[StudySample]:
    """Return the `samples` that share no text and no group with `others`."""
    excluded_keys = {name for other in others for name in (hash_text(other.text), other.group) if name}
    return [
        sample
        for sample in samples
        if sample.group not in excluded_keys and hash_text(sample.text) not in excluded_keys
    ]


def sample_balanced_pairs(samples: Iterable[StudySample], max_pair_count: int) -> list[StudySample]:
    """Return up to `max_pair_count` pairs. Both texts of a pair fill a window or neither does, so it leaks no label."""
    strata: dict[tuple[bool, bool], list[StudySample]] = {
        (is_full, is_machine): [] for is_full in (False, True) for is_machine in (False, True)
    }
    seen = set()
    for sample in sorted(
        samples, key=lambda sample: (sample.shuffle_key, sample.text, sample.is_machine, sample.generator)
    ):
        if (text_key := hash_text(sample.text)) not in seen:
            seen.add(text_key)
            strata[sample.token_count == FIRST_WINDOW.tokens, sample.is_machine].append(sample)
    pairs = (
        pair for is_full in (False, True) for pair in zip(strata[is_full, False], strata[is_full, True], strict=False)
    )
    # Sort by a pair's larger shuffle key, so that the first pairs use the first groups and leave the others intact.
    selected = sorted(pairs, key=lambda pair: max(sample.shuffle_key for sample in pair))[:max_pair_count]
    return list(chain.from_iterable(sorted(selected, key=lambda pair: compute_key(pair[0].text))))


def split_samples(samples: Sequence[StudySample], sizes: SplitSizes, test: Sequence[StudySample] = ()) -> StudySplits:
    """Split `samples`. A nonempty `test` is used unchanged as the test split.

    A split that rows of both classes specify is sampled from those rows. The other splits are sampled from the
    remaining rows, and shrink proportionally if those are too few for `sizes`.
    """
    requested_sizes = {
        Split.TEST: 0 if test else sizes.test,
        Split.VALIDATION: sizes.validation,
        Split.TRAIN: sizes.train,
    }
    remaining = remove_overlap(samples, test)
    classes = {(sample.split, sample.is_machine) for sample in remaining}
    predefined = {part for part in (Split.VALIDATION, Split.TEST) if {(part, False), (part, True)} <= classes}
    total_size = sum(size for part, size in requested_sizes.items() if part not in predefined)
    available_fraction = (
        len(sample_balanced_pairs((sample for sample in remaining if sample.split not in predefined), total_size))
        / 2
        / total_size
    )
    parts = {}
    for part, size in requested_sizes.items():
        candidates = [
            sample
            for sample in remaining
            if (sample.split == part if part in predefined else sample.split not in predefined)
        ]
        should_shrink = part not in predefined and part != Split.TRAIN
        parts[part] = sample_balanced_pairs(
            candidates, int(np.ceil(size * available_fraction)) if should_shrink else size
        )
        remaining = remove_overlap(remaining, candidates if part in predefined else parts[part])
    splits = StudySplits(parts[Split.TRAIN], parts[Split.VALIDATION], list(test) or parts[Split.TEST])
    for name, members in vars(splits).items():
        if not all(count_classes(members).values()):
            raise UsageError(_format_missing_class_error(name, samples))
    return splits


def _format_missing_class_error(split_name: str, samples: Sequence[StudySample]) -> str:
    counts = Counter((sample.is_machine, sample.token_count == FIRST_WINDOW.tokens) for sample in samples)
    human, machine = (f"{counts[is_machine, True]:,} and {counts[is_machine, False]:,}" for is_machine in (False, True))
    return (
        f"the {split_name} split lacks a class. Texts that fill {FIRST_WINDOW.tokens} tokens and shorter "
        "texts are balanced "
        f"separately; their counts are {human} human, and {machine} machine. Add labelled texts in more groups, "
        "or label whole inputs with --human and --machine."
    )
