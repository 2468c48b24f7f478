"""The training methods: one entry for each value of `tda train --method`.

Classes and functions are named as "module:attribute" in this package, so that importing it loads no heavy library.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tda.detectors.methods.settings import (
    LIKELIHOOD_SIGNALS,
    BaselineSettings,
    EnsembleSettings,
    GcnSettings,
    MethodSettings,
)
from tda.errors import UsageError
from tda.features.settings import FAMILIES, MAX_TOKENS

if TYPE_CHECKING:
    from tda.detectors.detector import Detector
    from tda.detectors.methods.fitting import FitResult, TrainingData

DEFAULT_METHOD = "linear"
GCN_ENCODER = "google-bert/bert-large-cased"


@dataclass(frozen=True)
class ExtractionDefaults:
    """A method's defaults for the extraction options of the same names. None keeps the option's general default."""

    encoder: str | None = None
    window_tokens: int | None = None
    families: tuple[str, ...] | None = None
    depth: int | None = None


@dataclass(frozen=True)
class FitProcedure:
    """Fits a method on one type of input: stored features or texts.

    `data_class` is a `TrainingData`, which provides the argument of `fit_function`. `options` are the names in
    `METHOD_OPTIONS` that apply.
    """

    data_class: str
    fit_function: str
    options: tuple[str, ...] = ()

    def load_data(self, *arguments: Any) -> TrainingData[Any]:
        return _resolve_attribute(self.data_class)(*arguments)

    def fit_detector(self, inputs: Any) -> FitResult:
        return _resolve_attribute(self.fit_function)(inputs)


@dataclass(frozen=True)
class TrainingMethod:
    """A training method. If it has both procedures, `on_features` is used when any input is an extraction.

    `detector_classes` maps the `method` value of each detector that it can produce to that detector's class. `settings`
    has its default hyperparameters. `required_families` are added to the families that the user selects.
    """

    name: str
    detector_classes: Mapping[str, str]
    on_features: FitProcedure | None = None
    on_texts: FitProcedure | None = None
    settings: MethodSettings | None = None
    extraction: ExtractionDefaults = field(default_factory=ExtractionDefaults)
    required_families: tuple[str, ...] = ()

    def check_options(self, names: Collection[str], procedure: FitProcedure | None = None) -> None:
        """Raise `UsageError` if an option in `names` does not apply to this method, or to its `procedure`, if set."""
        for name in names:
            option = f"--{name.replace('_', '-')}"
            if not any(name in candidate.options for candidate in (self.on_features, self.on_texts) if candidate):
                raise UsageError(f"{option} does not apply to --method {self.name}. Omit it.")
            if procedure and name not in procedure.options:
                fix = (
                    "needs texts, but the inputs include features. Omit it, or pass the text files"
                    if procedure is self.on_features
                    else "needs features, but the inputs are texts. Omit it, or train on the output of `tda extract`"
                )
                raise UsageError(f"with --method {self.name}, {option} {fix}.")

    def build_settings(self, option_values: Mapping[str, Any]) -> MethodSettings | None:
        """Return `settings`, with the fields that are keys of `option_values` replaced."""
        if self.settings is None:
            return None
        names = option_values.keys() & {setting.name for setting in fields(self.settings)}
        return replace(self.settings, **{name: option_values[name] for name in names})

    def add_required_families(self, families: Sequence[str] | None) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*(families or ()), *self.required_families)))


_COLUMN_OPTIONS = ("encoder", "depth", "language_model", "external_classifier", "thresholds", "pattern_thresholds")
_FEATURE_OPTIONS = (*_COLUMN_OPTIONS, "families", "hidden_layers")
_FINE_TUNING_OPTIONS = ("learning_rates", "epochs")
METHOD_OPTIONS = (*_FINE_TUNING_OPTIONS, "slor_passes", "edges", *_FEATURE_OPTIONS)

_FEATURE_DATA, _BASELINE_DATA = "feature_data:FeatureData", "text_data:BaselineData"
_LINEAR_CLASSES = {"linear": "linear.detector:LinearDetector"}
_FIT_LINEAR = FitProcedure(_FEATURE_DATA, "linear.grid_search:fit_linear_method", _FEATURE_OPTIONS)
_FIT_ENSEMBLE = FitProcedure("ensemble.fitting:EnsembleData", "ensemble.fitting:fit_ensemble")
_ENSEMBLE_SIGNALS, _ENSEMBLE_FAMILIES = ("ngram", "encoder", "topology"), (*FAMILIES, "hidden")
_ENSEMBLE_EXTRACTION = ExtractionDefaults("intfloat/e5-small-v2", families=_ENSEMBLE_FAMILIES, depth=6)
_DEFAULT_RECIPE = TrainingMethod(
    "default",
    {"experts": "experts.detector:ExpertsDetector", "ensemble": "ensemble.detector:EnsembleDetector"},
    on_features=FitProcedure("experts.fitting:ExpertsData", "experts.fitting:fit_experts", _FEATURE_OPTIONS),
    on_texts=replace(_FIT_ENSEMBLE, options=(*_FINE_TUNING_OPTIONS, *_COLUMN_OPTIONS, "families")),
    settings=EnsembleSettings(_ENSEMBLE_SIGNALS),
    extraction=_ENSEMBLE_EXTRACTION,
)

METHODS = {
    method.name: method
    for method in (
        TrainingMethod("linear", _LINEAR_CLASSES, on_features=_FIT_LINEAR),
        _DEFAULT_RECIPE,
        replace(
            _DEFAULT_RECIPE,
            name="thorough",
            settings=EnsembleSettings((*_ENSEMBLE_SIGNALS, *LIKELIHOOD_SIGNALS)),
            extraction=replace(_ENSEMBLE_EXTRACTION, families=(*_ENSEMBLE_FAMILIES, "likelihood")),
            required_families=("likelihood",),
        ),
        TrainingMethod(
            "fast",
            {"ngram": "ensemble.detector:NgramDetector"},
            on_texts=_FIT_ENSEMBLE,
            settings=EnsembleSettings(("ngram",)),
            extraction=_ENSEMBLE_EXTRACTION,
        ),
        TrainingMethod(
            "cls",
            _LINEAR_CLASSES,
            on_features=replace(_FIT_LINEAR, options=(*_COLUMN_OPTIONS, "hidden_layers")),
            extraction=ExtractionDefaults(families=("cls",)),
            required_families=("cls",),
        ),
        TrainingMethod(
            "tfidf",
            {"tfidf": "tfidf:TfidfDetector"},
            on_texts=FitProcedure(_BASELINE_DATA, "tfidf:fit_tfidf_method", ("encoder",)),
        ),
        TrainingMethod(
            "finetune",
            {"finetune": "finetuned.detector:FineTunedDetector"},
            on_texts=FitProcedure(
                _BASELINE_DATA, "finetuned.fitting:fit_finetuned", ("encoder", *_FINE_TUNING_OPTIONS)
            ),
            settings=BaselineSettings(),
        ),
        TrainingMethod(
            "slor",
            {"slor": "slor:SlorDetector"},
            on_texts=FitProcedure(_BASELINE_DATA, "slor:fit_slor", ("encoder", "slor_passes")),
            settings=BaselineSettings(),
        ),
        TrainingMethod(
            "gcn",
            {"gcn": "gcn.detector:GcnDetector"},
            on_texts=FitProcedure("gcn.fitting:GcnData", "gcn.fitting:fit_gcn", ("encoder", "epochs", "edges")),
            settings=GcnSettings(),
            extraction=ExtractionDefaults(GCN_ENCODER, window_tokens=MAX_TOKENS),
        ),
    )
}
DETECTOR_CLASSES = {name: path for method in METHODS.values() for name, path in method.detector_classes.items()}


def load_detector_class(stored_method: str) -> type[Detector]:
    """Import the class of the detectors whose `method` is `stored_method`, a key of `DETECTOR_CLASSES`."""
    return _resolve_attribute(DETECTOR_CLASSES[stored_method])


def _resolve_attribute(path: str) -> Any:
    return resolve_name(f"tda.detectors.methods.{path}")
