"""The methods that the token graph study compares, and its sample sizes. Imports no heavy library."""

from dataclasses import dataclass

from tda.corpus.generate.finetune_settings import FinetuneSettings
from tda.corpus.generate.sampling import PASSAGE_SAMPLING, SamplingSettings
from tda.detectors.methods.registry import GCN_ENCODER
from tda.detectors.methods.settings import GcnSettings
from tda.encoder.settings import DEFAULT_ENCODER
from tda.studies.attention.settings import METHOD_TITLES

GCN_EDGES = {"gcn": "sequence", "gcn-attention": "attention"}
GCN_STUDY_TITLES = {"gcn": "GCN", "gcn-attention": "GCN, edges from attention", **METHOD_TITLES}


@dataclass(frozen=True)
class GcnStudyDesign:
    """`passages` is the size of each class. All methods but the GCN use `encoder`. `tuning` names the generator."""

    passages: int = 2000
    methods: tuple[str, ...] = (*GCN_EDGES, "tfidf", "all", "all+hidden")
    encoder: str = DEFAULT_ENCODER
    gcn_encoder: str = GCN_ENCODER
    epochs: int = GcnSettings.epochs
    sampling: SamplingSettings = PASSAGE_SAMPLING
    tuning: FinetuneSettings = FinetuneSettings(max_tokens=80_000, drop_overlap=True)  # noqa: RUF009
