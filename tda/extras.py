"""Check for optional dependencies, and report the install command for missing ones."""

from importlib.util import find_spec

from tda.errors import UsageError

_EXTRAS = {
    "conllu": "treebanks",
    "deltalake": "delta",
    "docx": "documents",
    "nltk": "treebanks",
    "openpyxl": "documents",
    "protego": "corpus",
    "pypdfium2": "documents",
    "trafilatura": "corpus",
    "w3lib": "corpus",
    "yake": "corpus",
}
_PACKAGES = {"docx": "python-docx"}  # distribution names that differ from the module name


def require_modules(purpose: str, *modules: str) -> None:
    """Raise UsageError with the install command if any of `modules` is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        packages = [_PACKAGES.get(module, module) for module in missing]
        extras = ",".join(sorted({_EXTRAS[module] for module in missing}))
        raise UsageError(
            f"{purpose} needs {', '.join(packages)}. In a clone of tda, run: pip install '.[{extras}]'. "
            f"Without one, run: pip install {' '.join(packages)}"
        )
