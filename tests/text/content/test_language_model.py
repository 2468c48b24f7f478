import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from tda.text.content.language_model import get_model, load_model

TEXTS = [
    "The ferry was late again, and again, and again.",
    "Die F\u00e4hre kam wieder zu sp\u00e4t.",
    "DIE FA\u0308HRE KAM WIEDER ZU SPA\u0308T.",
    "Trajekt je opet kasnio.",
    "\u6e21\u8f6e\u53c8\u665a\u70b9\u4e86\u3002",
    "?",
    "",
]


@pytest.fixture(scope="module")
def library_identifier():
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def assert_equal_probabilities(model, library_identifier):
    library_identifier.set_languages(model.labels)
    for text in TEXTS:
        expected = dict(library_identifier.rank(text))
        assert model.compute_probabilities(text).tolist() == [expected.pop(label, 0) for label in model.labels]


def test_cache_is_written_reused_and_replaced_if_truncated(tmp_path, library_identifier, monkeypatch):
    assert_equal_probabilities(load_model(tmp_path / "cache"), library_identifier)
    [path] = (tmp_path / "cache").iterdir()
    path.write_bytes(b"ARROW1")
    load_model(path.parent)
    monkeypatch.setattr(LanguageIdentifier, "from_model_file", pytest.fail)
    assert_equal_probabilities(load_model(path.parent), library_identifier)


def test_model_loads_without_a_writable_cache(tmp_path, library_identifier):
    (tmp_path / "file").touch()
    assert_equal_probabilities(load_model(tmp_path / "file" / "cache"), library_identifier)


def test_model_loads_without_a_home_directory(library_identifier, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert_equal_probabilities(get_model.__wrapped__(), library_identifier)
