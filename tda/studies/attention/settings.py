"""The methods that the studies compare, and their sample sizes. Imports no heavy library."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tda.detectors.methods.settings import BaselineSettings
from tda.encoder.settings import DEFAULT_ENCODER, WindowSettings

METHOD_TITLES = {
    "tfidf": "TF-IDF",
    "cls": "Frozen CLS state",
    "finetune": "Fine-tuned encoder",
    "slor": "SLOR",
    "graph": "Graph features",
    "barcode": "Barcode features",
    "pattern": "Patterns, weighted",
    "pattern01": "Patterns, 0/1",
    "all": "All features",
    "hidden": "Hidden states",
    "all+hidden": "All features and hidden states",
}
FIRST_WINDOW = WindowSettings(max_windows=1)
UNSEEN_GENERATORS = ("openai-community/gpt2-medium", "openai-community/gpt2-large")
ENCODERS = (DEFAULT_ENCODER, "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base")


class SplitSizes(NamedTuple):
    """The maximum number of texts in each split."""

    train: int
    validation: int
    test: int


@dataclass(frozen=True)
class ExperimentBudget:
    """Sample sizes. `sizes` and `unseen_texts` are per class; other counts include both classes, and 0 means all.

    `slor_texts` is the number of validation texts that SLOR's linear model is fitted to. `small_sizes` apply to the
    comparisons of encoders and of decoding methods.
    """

    sizes: SplitSizes = SplitSizes(4000, 300, 500)  # noqa: RUF009
    small_sizes: SplitSizes = SplitSizes(200, 50, 150)  # noqa: RUF009
    probe_sizes: SplitSizes = SplitSizes(1500, 300, 600)  # noqa: RUF009
    unseen_texts: int = 250
    finetune_texts: int = 2000
    slor_texts: int = 100
    baselines: BaselineSettings = field(default_factory=BaselineSettings)


PAPER_BUDGET = ExperimentBudget(
    sizes=SplitSizes(20_000, 2500, 2500),
    small_sizes=SplitSizes(5000, 1000, 4000),
    probe_sizes=SplitSizes(25_000, 5000, 5000),
    unseen_texts=2500,
    finetune_texts=0,
    slor_texts=0,
    baselines=BaselineSettings((1e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3, 0.01, 0.05, 0.1, 0.5, 1.0), 5, slor_passes=0),
)
