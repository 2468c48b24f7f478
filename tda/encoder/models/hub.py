"""Load Hugging Face models and tokenizers, from the local cache if possible."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from tda.errors import TdaError
from tda.io.storage import get_storage, is_s3

SHIPPED_ENCODER = "intfloat/e5-small-v2"
# The commits of the models that the shipped detectors were trained with.
PINNED_REVISIONS = {
    SHIPPED_ENCODER: "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "HuggingFaceTB/SmolLM2-135M": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
    "openai-community/roberta-base-openai-detector": "6cba99c003b711c7fe94f8a3aa2be35a792cb6fa",
}


def from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """Return `loader.from_pretrained(name)`. Contact the hub only for files that are not cached."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if (Path(name).is_absolute() or name.startswith(".")) and not Path(name).is_dir():
        raise TdaError(f"there is no model directory {name}. If the model has moved, pass its new path as the encoder.")

    def load_object(**location: Any) -> Any:
        loaded = loader.from_pretrained(name, **location, **options)
        # With a model's config and no tokenizer files, transformers makes a tokenizer of special tokens alone.
        if isinstance(loaded, transformers.PreTrainedTokenizerBase) and len(loaded) <= len(loaded.all_special_ids):
            raise ValueError("it has no vocabulary")
        return loaded

    return _load_from_cache_or_hub(name, load_object)


def download_file(name: str, file_name: str) -> str:
    """Return the local path of `file_name` of the hub model `name`, and download it if it is not cached."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # The documented layout of the cache. Importing the hub's client to resolve it would take 0.25 seconds.
    if revision := PINNED_REVISIONS.get(name):
        path = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots", revision, file_name)
        if path.is_file():
            return str(path)

    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    return _load_from_cache_or_hub(name, partial(hf_hub_download, name, file_name))


def _load_from_cache_or_hub[Result](name: str, load: Callable[..., Result]) -> Result:
    # Some hub mirrors serve only the main branch. A detector rejects other weights by their hash.
    revisions = [{"revision": PINNED_REVISIONS[name]}, {}] if name in PINNED_REVISIONS else [{}]
    for local_files_only, revision in product((True, False), revisions):
        try:
            return load(local_files_only=local_files_only, **revision)
        except Exception as error:  # transformers, the hub client and safetensors share no base class
            failure_reason = str(error).strip().partition("\n")[0]
    raise TdaError(
        f'cannot load the model "{name}": {failure_reason.rstrip(".")}. '
        "Pass a name on the Hugging Face hub, or a directory that save_pretrained wrote, with its tokenizer."
    )


def add_model_file_versions(settings: object, name: str, endpoint: str | None = None) -> object:
    """Return `settings` with the versions of the model's files, if `name` is a directory or an S3 prefix.

    The result is a fingerprint input that changes with the model, and is faster to get than a hash of the weights.
    """
    if is_s3(name):
        listing = get_storage(name, endpoint).list_directory(name.rstrip("/"))
        return [settings, [(file.uri, file.size, file.version) for file in listing.files]]
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    return (
        [settings, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]] if files else settings
    )
