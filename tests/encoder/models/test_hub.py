import pytest
from huggingface_hub import try_to_load_from_cache

from tda.encoder.models.hub import PINNED_REVISIONS, SHIPPED_ENCODER, download_file, from_pretrained


def test_a_pinned_revision_is_requested_before_the_main_branch():
    requested_revisions = []

    class MainBranchMirror:
        @staticmethod
        def from_pretrained(name, local_files_only, revision="main"):
            if not local_files_only:
                requested_revisions.append(revision)
            if local_files_only or revision != "main":
                raise OSError("not found")
            return "model"

    name, revision = next(iter(PINNED_REVISIONS.items()))
    assert from_pretrained(MainBranchMirror, name) == "model"
    assert requested_revisions == [revision, "main"]


@pytest.mark.model
def test_a_cached_pinned_file_is_found_without_the_hub_client(monkeypatch):
    download_file(SHIPPED_ENCODER, "config.json")
    expected = try_to_load_from_cache(SHIPPED_ENCODER, "config.json", revision=PINNED_REVISIONS[SHIPPED_ENCODER])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert download_file(SHIPPED_ENCODER, "config.json") == expected
