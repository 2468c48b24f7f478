import pytest

from tests.detectors.methods.ensemble.corpora import make_trainer


@pytest.fixture(scope="session")
def trainer(tmp_path_factory, tiny_encoder, tiny_language_model):
    return make_trainer(tmp_path_factory.mktemp("stages"), tiny_encoder, tiny_language_model)
