"""Test that a scan which names a shipped detector resumes after a release replaces that detector."""

import pytest

from tda.detectors.file import SUPERSEDED_HASHES, load_detector

RELEASED_HASHES = [
    ("default", "d5f3a4ba22db238c85d094d1d9623376"),
    ("thorough", "fa7adbd5a7310bf194e66f8dd2f9d685"),
    ("fast", "a96027fa8aa74d4b7faf5a140d9df2e3"),
    ("default", "d6c07b9443d4159691659b8cd97a475f"),
    ("thorough", "e0e9db66833b5bbf06777a29241ae1be"),
    ("fast", "5fa46c9326da67cb1345c4e4541472cf"),
]


@pytest.mark.parametrize(("name", "weights_hash"), RELEASED_HASHES)
def test_released_detector_is_shipped_or_superseded(name, weights_hash):
    assert weights_hash in (load_detector(name).weights_hash, *SUPERSEDED_HASHES.get(name, ()))
