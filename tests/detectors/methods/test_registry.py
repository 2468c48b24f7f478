import subprocess
import sys
from dataclasses import fields
from pkgutil import resolve_name

import pytest

from tda.cli.commands.train import TrainArgs
from tda.detectors.methods.fitting import TrainingData
from tda.detectors.methods.registry import METHOD_OPTIONS, METHODS, load_detector_class
from tda.detectors.methods.settings import GcnSettings
from tda.errors import UsageError


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_entry_names_existing_classes_functions_and_options(method):
    assert [load_detector_class(name).method for name in method.detector_classes] == list(method.detector_classes)
    procedures = [procedure for procedure in (method.on_features, method.on_texts) if procedure]
    assert procedures
    for procedure in procedures:
        assert issubclass(resolve_name(f"tda.detectors.methods.{procedure.data_class}"), TrainingData)
        assert callable(resolve_name(f"tda.detectors.methods.{procedure.fit_function}"))
        assert set(procedure.options) <= set(METHOD_OPTIONS) <= {option.name for option in fields(TrainArgs)}


def test_build_settings_replaces_only_declared_fields():
    assert METHODS["gcn"].build_settings({"epochs": 7, "encoder": "bert"}) == GcnSettings(7, "sequence")
    with pytest.raises(UsageError, match="one value for --learning-rates; got 2"):
        METHODS["default"].build_settings({"learning_rates": (0.1, 0.2)})


def test_check_options_names_the_type_of_input_that_an_option_needs():
    method = METHODS["default"]
    method.check_options(["epochs", "hidden_layers"])
    with pytest.raises(UsageError, match="--epochs needs texts"):
        method.check_options(["epochs"], method.on_features)
    with pytest.raises(UsageError, match="--hidden-layers needs features"):
        method.check_options(["hidden_layers"], method.on_texts)


def test_import_loads_no_heavy_library():
    script = "import sys, tda.detectors.methods.registry; print(*{'torch', 'pyarrow', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
