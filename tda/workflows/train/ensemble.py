"""Settings for a program that calls `EnsembleTrainer` on texts of its own."""

from tda.detectors.methods.ensemble.trainer import RecipeSettings
from tda.detectors.methods.registry import METHODS
from tda.encoder.device import select_device, select_precision
from tda.workflows.extract.job import ExtractOptions


def make_recipe_settings(method: str, options: ExtractOptions, learning_rate: float | None = None) -> RecipeSettings:
    """Return the settings of `method`, with `options` overriding its defaults."""
    job = options.with_defaults(ExtractOptions.for_method(METHODS[method])).create_job(None)
    precision = job.precision or select_precision(select_device())
    return RecipeSettings(job.encoder, precision, job.windows, job.features, learning_rate)
