"""The rules that select a file as an input: the argument's glob, the path filters and the skip rules."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tda.io.listing.globs import GlobPattern, has_magic
from tda.io.listing.skip_rules import UNKNOWN_TYPE, get_file_type_reason, get_metadata_reason, is_hidden
from tda.io.readers.formats import parse_file_name
from tda.io.storage import join_uri, resolve_uri

_RUN_OUTPUT_PATH = re.compile(r"(scores|features|runs|state)/|(metrics\.json|report\.html)$")


@dataclass(frozen=True)
class InputSpec:
    """One input argument. `root` is its path before any wildcard. `is_file` means that it names a single file."""

    root: str
    glob: GlobPattern
    is_file: bool = False

    def split_relative_path(self, uri: str) -> list[str] | None:
        """Return the components of `uri` relative to `root`, or None if `uri` is outside it."""
        if uri == self.root:
            return None if self.glob.parts else [get_basename(uri)]
        prefix = join_uri(self.root, "")
        return uri[len(prefix) :].split("/") if uri.startswith(prefix) else None


class PathFilter:
    """Globs that match at any depth under an input's root. One with a slash may also start at the root's name."""

    def __init__(self, patterns: Sequence[str]) -> None:
        anchored = [pattern for pattern in patterns if pattern.startswith(("/", "./", "../", "~/", "s3://"))]
        self._anchored = [split_glob(pattern) for pattern in anchored]
        self._unanchored = [GlobPattern(f"**/{pattern}") for pattern in patterns if pattern not in anchored]
        self.has_patterns = bool(patterns)
        self.last_parts = [get_basename(pattern) for pattern in patterns]

    def match_uri(self, uri: str, root: str, names: list[str]) -> bool:
        for glob in self._unanchored:
            path = names if len(glob.parts) == 2 else [*root.split("/")[-2 if uri == root else -1 :][:1], *names]
            if glob.match_path(path):
                return True
        return any(
            (relative_names := input_spec.split_relative_path(uri)) and input_spec.glob.match_path(relative_names)
            for input_spec in self._anchored
        )


@dataclass(frozen=True)
class SelectionRules:
    include: PathFilter
    exclude: PathFilter
    output: str | None
    reader_version: int

    def is_selected(self, input_spec: InputSpec, uri: str) -> bool:
        """Return whether `input_spec` and these rules select the resolved `uri`, whether or not the file exists."""
        names = input_spec.split_relative_path(uri)
        return bool(names and input_spec.glob.match_path(names) and not self.get_skip_reason(uri, input_spec, names))

    def get_skip_reason(self, uri: str, input_spec: InputSpec, names: list[str]) -> str | None:
        """Return the reason to skip a file that `input_spec` matches, or None if it is read."""
        name = names[-1]
        if reason := self.get_path_skip_reason(uri, input_spec, names):
            return reason
        if reason := get_metadata_reason(name):
            return reason
        if self.include.has_patterns and not self.include.match_uri(uri, input_spec.root, names):
            return "excluded"
        if input_spec.is_file:
            return None
        reason = get_file_type_reason(name, self.reader_version)
        if (
            reason
            and reason.startswith(UNKNOWN_TYPE)
            and self._is_extension_requested(parse_file_name(name).extension, input_spec)
        ):
            return None
        return reason

    def get_path_skip_reason(self, uri: str, input_spec: InputSpec, names: list[str]) -> str | None:
        """Return a skip reason that applies to directories as well as files, or None."""
        if self._is_output(uri, input_spec):
            return "the run's own output"
        if self.exclude.has_patterns and self.exclude.match_uri(uri, input_spec.root, names):
            return "excluded"
        for name in () if input_spec.is_file else names:
            if is_hidden(name) and not input_spec.glob.match_hidden_name(name):
                return "hidden"
        return None

    def _is_output(self, uri: str, input_spec: InputSpec) -> bool:
        if self.output is None or not uri.startswith(output_prefix := join_uri(self.output, "")):
            return False
        # If the output directory also contains the input, only the paths that a run writes count as output.
        return not join_uri(input_spec.root, "").startswith(output_prefix) or bool(
            _RUN_OUTPUT_PATH.match(uri, len(output_prefix))
        )

    def _is_extension_requested(self, extension: str, input_spec: InputSpec) -> bool:
        """Return whether the input's glob or an include pattern explicitly names `extension`."""
        return any(f".{extension}" in part.lower() for part in input_spec.glob.parts[-1:] + self.include.last_parts)


def split_glob(argument: str, resolve_root: Callable[[str], str] = resolve_uri) -> InputSpec:
    parts = argument.split("/")
    first = next((index for index, part in enumerate(parts) if has_magic(part)), len(parts))
    root = "/".join(parts[:first]) or ("/" if first else ".")
    return InputSpec(resolve_root(root), GlobPattern("/".join(parts[first:])))


def get_basename(uri: str) -> str:
    return uri.rpartition("/")[2]
