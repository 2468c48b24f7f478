"""Describe each feature for the explanation page. Barcodes are described by attention weight, which is 1 - distance."""

import re

_TARGETS = {
    "self": "itself",
    "previous": "the previous token",
    "next": "the next token",
    "cls": "the start token",
    "sep": "the end token",
    "comma": "commas",
    "period": "periods",
    "punctuation": "commas and periods",
}
# Keys are feature names, with {} in place of a numeric parameter.
_COUNT_DESCRIPTIONS = {
    "edges@{}": "Edges with a weight of {} or more",
    "strong_components@{}": "Strongly connected components, with edges of {} or more",
    "cycles@{}": "Directed cycles along edges of {} or more, counted up to 500",
    "betti0@{}": "Connected components, with edges of {} or more",
    "betti1@{}": "Independent cycles among edges of {} or more",
    "h0_count": "Spanning tree edges with a weight below 1",
    "h0_deaths>=0.75": "Spanning tree edges with a weight of 0.25 or less",
    "h0_deaths>=0.5": "Spanning tree edges with a weight of 0.5 or less",
    "h0_deaths<=0.25": "Spanning tree edges with a weight of 0.75 or more, but below 1",
    "h1_count": "H1 bars: unfilled cycles at any threshold",
    "h1_births>=0.25": "H1 bars that start at a weight of 0.75 or less",
    "h1_births<=0.95": "H1 bars that start at a weight of 0.05 or more",
    "h1_births<=0.7": "H1 bars that start at a weight of 0.3 or more",
}
_DESCRIPTIONS = {
    **_COUNT_DESCRIPTIONS,
    "mean_degree@{}": "Edges of {} or more per token",
    "h0_sum": "Total length of the spanning tree: the sum of 1 minus each edge's weight",
    "h0_mean": "Mean length of a spanning tree edge",
    "h0_variance": "Variance of the spanning tree's edge lengths",
    "h0_entropy": "Entropy of the spanning tree's edge lengths",
    "h0_longest_death": "Length of the longest spanning tree edge",
    "h1_sum": "Total length of the H1 bars",
    "h1_mean": "Mean length of an H1 bar",
    "h1_variance": "Variance of the H1 bar lengths",
    "h1_entropy": "Entropy of the H1 bar lengths",
    "h1_longest_birth": "Distance at which the longest H1 bar starts",
    "h1_longest_death": "Distance at which the longest H1 bar ends",
    **{f"to_{name}": f"Distance from a map that attends only to {words}" for name, words in _TARGETS.items()},
    **{
        f"to_{name}@{{}}": f"Distance of the edges of {{}} or more from a graph that points only to {words}"
        for name, words in _TARGETS.items()
    },
    "output{}": "Unit {} of the head's output at the start token",
    "expert{}": "N-gram score for generator family {}",
    "hidden{}": "Unit {} of the layer's mean state",
    "cls{}": "Unit {} of the layer's state at the start token",
    "state{}": "Unit {} of the language model's mean state",
    "log_odds": "Log-odds of the external classifier's first label",
    "log_probability": "Log-probability of the tokens under the language model",
    "entropy": "Entropy of the model's next-token distribution",
    "variance": "Variance of the log-probability under the model's own distribution",
    "log_rank": "Logarithm of the tokens' rank in the model's predictions",
    "mass_above": "Probability that the model gave to likelier tokens",
    "excess": "Log-probability of the tokens, minus its expected value",
    "standard_excess": "Log-probability minus its expected value, in standard deviations",
    "rank<={}": "Fraction of tokens in the model's top {}",
    "mass_above>={}": "Fraction of tokens outside the likeliest {} of the probability",
    "log_probability_spread": "Spread of the tokens' log-probabilities",
    "entropy_spread": "Spread of the entropy across tokens",
    "excess_spread": "Spread of the log-probability minus its expected value",
    "log_probability_step": "Change in log-probability between adjacent tokens",
    "curvature": "Probability curvature: the window's log-probability against the model's own samples",
    "surprise_ratio": "Ratio of the surprisal to its expected value",
    "rank_ratio": "Ratio of the tokens' rank to their surprisal",
}
_NUMBER = re.compile(r"\d[\d.e-]*\Z")


def describe_feature(column: str) -> str:
    name, number = _parse_column(column)
    return _DESCRIPTIONS[name].format(number)


def is_count(column: str) -> bool:
    return _parse_column(column)[0] in _COUNT_DESCRIPTIONS


def _parse_column(column: str) -> tuple[str, str]:
    """Return the description key of `column` and its numeric parameter, or "" if it has none."""
    name = column.partition(".")[2]
    if name in _DESCRIPTIONS or not (number := _NUMBER.search(name)):
        return name, ""
    return f"{name[: number.start()]}{{}}", number[0]
