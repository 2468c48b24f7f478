"""Print how labels such as 0 and 1 are interpreted, before any long computation."""

from typing import TYPE_CHECKING

from tda.cli.console import print_stderr
from tda.evaluation.labels import parse_label

if TYPE_CHECKING:
    from tda.pipeline.options import InputSettings
    from tda.pipeline.state.store import OutputDirectory


def print_label_mapping(inputs: InputSettings, work_output: OutputDirectory | None = None) -> None:
    from tda.workflows.train.numeric_labels import count_numeric_labels

    if not inputs.read_settings.label_key:
        return
    if counts := count_numeric_labels(inputs, work_output):
        mapping = ", ".join(
            f"{label} is {'machine' if parse_label(label) else 'human'} ({count:,})"
            for label, count in sorted(counts.items())
        )
        print_stderr(
            f"Labels and their counts: {mapping}. If the data means the reverse, relabel it as human and machine."
        )
