"""A study's output files: metrics as JSON, tables as Markdown, and a plot."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tda.io.storage import join_uri
from tda.report.plots import Interval
from tda.report.tables import Table
from tda.studies.workspace import StudyWorkspace

ACCURACY_NOTE = "Accuracy in percent at the 0.5 boundary, with its 95% interval."


@dataclass(frozen=True)
class StudyResult:
    name: str
    metrics: Mapping[str, Any]
    tables: Sequence[Table]
    plot: bytes

    @property
    def markdown(self) -> str:
        return "\n".join(table.to_markdown() for table in self.tables)

    def write(self, workspace: StudyWorkspace) -> list[str]:
        """Write the JSON, Markdown and PNG files to `workspace`, and return their URIs."""
        figures = f"{json.dumps(self.metrics, indent=1, allow_nan=False)}\n"
        contents = {"json": figures.encode(), "md": self.markdown.encode(), "png": self.plot}
        files = {
            join_uri(workspace.uri, f"{self.name}.{extension}"): content for extension, content in contents.items()
        }
        for uri, content in files.items():
            workspace.storage.write(uri, content)
        return list(files)


def get_accuracy(metrics: Mapping[str, Any]) -> Interval:
    """Return the accuracy and its interval's bounds from the JSON form of `metrics`."""
    low, high = metrics["intervals"]["accuracy"]
    return metrics["accuracy"], low, high


def format_accuracy(metrics: Mapping[str, Any] | None) -> str:
    return format_percent_interval(*get_accuracy(metrics)) if metrics else ""


def format_percent_interval(value: float, low: float, high: float) -> str:
    return f"{100 * value:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def format_class_sizes(class_sizes: Mapping[str, int]) -> str:
    return f"{class_sizes['human']:,} + {class_sizes['machine']:,}"


def format_milliseconds(milliseconds: float | None) -> str:
    return "" if milliseconds is None else f"{milliseconds:,.{int(milliseconds < 100)}f}"
