"""Convert scores to p-values by comparison with the scores of held-out human texts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from tda.detectors.tensors import Tensors, add_prefix, compute_content_hash, select_prefix
from tda.errors import UsageError

DEFAULT_FPR = 0.01
MAX_BANDS = 3
POOLED_DOMAIN = "(pooled)"
ALL_DOMAINS = "(all)"
DOMAIN_TOLERANCE = 2
_CANDIDATE_EDGE_COUNT = 32
_SOURCE_FIELDS = ("human_sources", "machine_sources")


def compute_min_text_count(fpr: float) -> int:
    """Return the minimum number of texts for which the smallest p-value, 1 / (1 + count), is at most `fpr`."""
    return math.ceil(1 / fpr) - 1


MIN_TEXTS = compute_min_text_count(DEFAULT_FPR)


@dataclass(frozen=True, eq=False)
class ReferenceDistribution:
    """The ascending float32 scores of the human texts of one domain, or of pooled domains, in one length band.

    Such texts may be flagged at up to `tolerance` times the false-positive rate.
    """

    band: int
    domain: str
    scores: np.ndarray
    tolerance: int = 1

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Return the lowest rate at which this reference allows each of `scores` to be flagged."""
        higher_or_equal_counts = len(self.scores) - np.searchsorted(self.scores, scores, side="left")
        p_values = (1 + higher_or_equal_counts) / (1 + len(self.scores)) / self.tolerance
        # Above a domain's maximum score, only the band's larger reference can resolve low rates.
        return p_values if self.tolerance == 1 else np.where(higher_or_equal_counts > 0, p_values, 0)


@dataclass(frozen=True, eq=False)
class LeftOutSource:
    """The float32 p-values of one source's texts under a detector that was built the same way, but without it."""

    name: str
    human: np.ndarray
    machine: np.ndarray


class FlaggedRanges(NamedTuple):
    """The (min, max) flagged fraction over human sources, and over machine sources."""

    human: tuple[float, float]
    machine: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Calibration:
    """Reference distributions of human scores, by length band and domain.

    Band b + 1 starts at `edges[b]` tokens. `keys` identifies the texts, so that evaluation can exclude them.
    `median_tokens` is the median, over the first band's texts, of each text's shortest prefix. `left_out` has the
    results of the same procedure on held-out sources. `human_sources` and `machine_sources` have the float32 scores of
    such sources by name, and are the references of the prevalence estimate. `spans` is the calibration of the
    texts' span evidence, for a detector with token scores.
    """

    edges: tuple[int, ...]
    references: tuple[ReferenceDistribution, ...]
    keys: np.ndarray
    median_tokens: int = 0
    left_out: tuple[LeftOutSource, ...] = ()
    human_sources: Mapping[str, np.ndarray] = field(default_factory=dict)
    machine_sources: Mapping[str, np.ndarray] = field(default_factory=dict)
    spans: Calibration | None = None

    def __post_init__(self) -> None:
        if {reference.band for reference in self.references} != set(range(len(self.edges) + 1)):
            raise ValueError("a length band of its calibration has no texts")

    @classmethod
    def fit(
        cls,
        scores: np.ndarray,
        tokens: np.ndarray,
        domains: np.ndarray,
        keys: np.ndarray,
        edges: tuple[int, ...] | None = None,
        min_domain_size: int = MIN_TEXTS,
    ) -> Self:
        """Fit a calibration. Each array has one entry per prefix of a human text: one window, two windows, and so on.

        A text's entries share its key, and no two texts share a group. By default, `edges` are selected from `tokens`.
        Domains with fewer than `min_domain_size` texts in a band are pooled.
        """
        order = np.lexsort((tokens, keys))
        scores, tokens, domains = scores[order].astype(np.float32), tokens[order], domains[order]
        unique_keys, text_indices = np.unique(keys[order], return_inverse=True)
        if len(unique_keys) < MIN_TEXTS:
            raise UsageError(
                f"a false-positive rate of {DEFAULT_FPR:g} requires {MIN_TEXTS} human texts, one per group, "
                f"that were not used in training or validation; there are {len(unique_keys)}."
            )
        is_whole = np.append(text_indices[1:] != text_indices[:-1], True)
        if 2 * (score_count := len(np.unique(scores[is_whole]))) < len(unique_keys):
            raise UsageError(
                f"the scores tie: {len(unique_keys):,} human texts have {score_count:,} distinct scores, so they "
                "do not show how human text varies. Check that the texts differ within the windows that are scored."
            )
        edges = _select_band_edges(tokens, text_indices) if edges is None else edges
        bands = np.searchsorted(edges, tokens, side="right")
        references = []
        for band in range(len(edges) + 1):
            in_band = bands == band
            starts = _find_text_starts(text_indices[in_band])
            # A text counts once, with its highest score in the band, so the rate holds at each of those lengths.
            max_scores = np.maximum.reduceat(scores[in_band], starts)
            by_domain = _build_domain_references(band, max_scores, domains[in_band][starts], min_domain_size)
            has_several_domains = len(by_domain) > 1
            is_whole_in_band = in_band & is_whole
            if min_domain_size <= is_whole_in_band.sum() < len(starts):
                # Complete short texts may be harder than the prefixes of long ones.
                whole_text_references = _build_domain_references(
                    band, scores[is_whole_in_band], domains[is_whole_in_band], min_domain_size
                )
                by_domain += [
                    replace(reference, domain=f"{reference.domain} (whole texts)".lstrip())
                    for reference in whole_text_references
                ]
            if has_several_domains:
                references.append(ReferenceDistribution(band, ALL_DOMAINS, np.sort(max_scores)))
                by_domain = [replace(reference, tolerance=DOMAIN_TOLERANCE) for reference in by_domain]
            references += by_domain
        min_lengths = tokens[bands == 0][_find_text_starts(text_indices[bands == 0])]
        return cls(edges, tuple(references), unique_keys, int(np.median(min_lengths)))

    @property
    def text_count(self) -> int:
        return len(self.keys)

    @property
    def min_fpr(self) -> float:
        return 1 / (1 + self._min_text_count)

    @property
    def _min_text_count(self) -> int:
        return min(len(reference.scores) for reference in self.references if reference.tolerance == 1)

    @property
    def recommended_min_fpr(self) -> float:
        """`min_fpr`, rounded up to two significant digits."""
        return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(self.min_fpr)))

    @cached_property
    def hash(self) -> str:
        return compute_content_hash(self.to_json(), self.to_tensors())

    def check_fpr(self, fpr: float) -> None:
        """Raise `UsageError` if `fpr` is outside (0, 1) or below the smallest possible p-value."""
        if not 0 < fpr < 1:
            raise UsageError(f"a false-positive rate must be between 0 and 1, such as {DEFAULT_FPR:g}; got {fpr:g}.")
        if fpr < self.min_fpr:
            raise UsageError(
                f"a false-positive rate of {fpr:g} requires {np.ceil(1 / fpr - 1):,.0f} human texts in each length "
                f"band, and this detector's calibration has as few as {self._min_text_count:,}. Choose a rate of "
                f"{self.recommended_min_fpr:g} or more, or run `tda calibrate` on more human texts."
            )

    def compute_p_values(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return float32 [texts]: the largest p-value over the references of each text's band."""
        bands = np.searchsorted(self.edges, tokens, side="right")
        exact = np.zeros(len(scores))
        short_indices = np.flatnonzero(tokens < self.median_tokens)
        if len(short_indices):
            scores = scores.copy()
            scores[short_indices] = self._shrink_scores(scores[short_indices], tokens[short_indices])
        for reference in self.references:
            in_band = bands == reference.band
            exact[in_band] = np.maximum(exact[in_band], reference.compute_p_values(scores[in_band]))
        # Rounded down, since the float32 nearest to 1/20 would fail `p_value <= 0.05`.
        rounded = exact.astype(np.float32)
        return np.where(rounded > exact, np.nextafter(rounded, np.float32(0)), rounded)

    def get_flagged_ranges(self, fpr: float) -> FlaggedRanges | None:
        """Return the flagged fractions of the `left_out` sources at `fpr`, or None if there are no such sources."""

        def get_range(sources: list[np.ndarray]) -> tuple[float, float]:
            fractions = [float(np.mean(p_values.astype(np.float64) <= fpr)) for p_values in sources if len(p_values)]
            return min(fractions), max(fractions)

        if not self.left_out:
            return None
        human, machine = [source.human for source in self.left_out], [source.machine for source in self.left_out]
        return FlaggedRanges(get_range(human), get_range(machine))

    def _shrink_scores(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Shrink high `scores` of texts shorter than `median_tokens`: a mean over n tokens varies as 1 / sqrt(n)."""
        centre = min(np.median(reference.scores) for reference in self.references if reference.band == 0)
        return np.minimum(scores, centre + (scores - centre) * np.sqrt(tokens / self.median_tokens))

    def to_json(self) -> dict[str, Any]:
        references = [
            {"band": reference.band, "domain": reference.domain, "texts": len(reference.scores)}
            | ({} if reference.tolerance == 1 else {"tolerance": reference.tolerance})
            for reference in self.references
        ]
        optional = {"usual_tokens": self.median_tokens, "left_out": [source.name for source in self.left_out]}
        optional |= {key: list(getattr(self, key)) for key in _SOURCE_FIELDS}
        optional |= {"spans": self.spans and self.spans.to_json()}
        return {"edges": list(self.edges), "references": references} | {
            name: value for name, value in optional.items() if value
        }

    def to_tensors(self) -> Tensors:
        tensors = {"keys": self.keys} | {
            f"scores{index}": reference.scores for index, reference in enumerate(self.references)
        }
        for index, source in enumerate(self.left_out):
            tensors |= {f"human{index}": source.human, f"machine{index}": source.machine}
        for key in _SOURCE_FIELDS:
            tensors |= {f"{key}{index}": scores for index, scores in enumerate(getattr(self, key).values())}
        return tensors | add_prefix(self.spans.to_tensors() if self.spans else {}, "spans.")

    @classmethod
    def from_stored(cls, data: dict[str, Any], tensors: Tensors) -> Self:
        references = (
            ReferenceDistribution(
                reference["band"], reference["domain"], tensors[f"scores{index}"], reference.get("tolerance", 1)
            )
            for index, reference in enumerate(data["references"])
        )
        left_out = (
            LeftOutSource(name, tensors[f"human{index}"], tensors[f"machine{index}"])
            for index, name in enumerate(data.get("left_out", ()))
        )
        edges = tuple(int(edge) for edge in data["edges"])
        sources = {
            key: {name: tensors[f"{key}{index}"] for index, name in enumerate(data.get(key, ()))}
            for key in _SOURCE_FIELDS
        }
        median_tokens = int(data.get("usual_tokens", 0))
        spans = cls.from_stored(data["spans"], select_prefix(tensors, "spans.")) if "spans" in data else None
        return cls(edges, tuple(references), tensors["keys"], median_tokens, tuple(left_out), spans=spans, **sources)


def _select_band_edges(tokens: np.ndarray, text_indices: np.ndarray) -> tuple[int, ...]:
    """Return edges that group lengths of similar noise. Bands reduce the sample size, so few texts get few bands."""
    sorted_tokens = np.sort(tokens)
    # A mean over n tokens varies as 1 / sqrt(n).
    noise = np.concatenate([[0], np.cumsum(np.maximum(sorted_tokens, 1) ** -0.5)])

    def compute_explained_variance(edges: tuple[int, ...]) -> float:
        boundaries = [0, *np.searchsorted(sorted_tokens, edges), len(sorted_tokens)]
        return sum((noise[stop] - noise[start]) ** 2 / max(stop - start, 1) for start, stop in pairwise(boundaries))

    def has_enough_texts(edges: tuple[int, ...]) -> bool:
        bands = np.searchsorted(edges, tokens, side="right")
        return all(len(_find_text_starts(text_indices[bands == band])) >= MIN_TEXTS for band in range(len(edges) + 1))

    candidates = _list_candidate_edges(sorted_tokens, window_tokens=tokens[_find_text_starts(text_indices)].max())
    max_band_count = min(MAX_BANDS, max(len(tokens) // (2 * MIN_TEXTS), 1))
    choices = [edges for count in range(max_band_count) for edges in combinations(candidates, count)]
    return next(filter(has_enough_texts, sorted(choices, key=compute_explained_variance, reverse=True)))


def _list_candidate_edges(sorted_tokens: np.ndarray, window_tokens: int) -> list[int]:
    """Return candidate edges. Above one window they are 2, 4, 8, ... full windows, where long texts have prefixes."""
    lengths = sorted_tokens[np.linspace(0, len(sorted_tokens) - 1, _CANDIDATE_EDGE_COUNT).astype(int)]
    doublings = np.log2(np.maximum(lengths // window_tokens, 1)).astype(int)
    return [int(edge) for edge in np.unique(np.minimum(lengths, window_tokens << doublings)) if edge > sorted_tokens[0]]


def _find_text_starts(text_indices: np.ndarray) -> np.ndarray:
    """Return the index of each text's first entry in the ascending `text_indices`."""
    return np.flatnonzero(np.diff(text_indices, prepend=-1))


def _build_domain_references(
    band: int, scores: np.ndarray, domains: np.ndarray, min_size: int
) -> list[ReferenceDistribution]:
    names, codes, counts = np.unique(domains, return_inverse=True, return_counts=True)
    large_codes = np.flatnonzero(counts >= min_size)
    references = [ReferenceDistribution(band, str(names[code]), np.sort(scores[codes == code])) for code in large_codes]
    is_pooled = counts[codes] < min_size
    if is_pooled.any():
        if is_pooled.sum() < min_size and len(large_codes):
            # The domain that is added to the pool also keeps its own reference, which easier texts cannot dilute.
            is_pooled |= codes == large_codes[counts[large_codes].argmin()]
        references.append(ReferenceDistribution(band, POOLED_DOMAIN, np.sort(scores[is_pooled])))
    return references
