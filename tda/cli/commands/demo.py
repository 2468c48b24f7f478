"""The `tda demo` command."""

import shlex
import time

import click

from tda.cli.command import Command
from tda.cli.console import print_stdout, write_stdout
from tda.report.text import escape_unprintable


@click.command(cls=Command)
@click.argument("folder", default="tda-demo", metavar="[DIR]")  # the name is also its --settings key
@click.pass_context
def demo(context: click.Context, folder: str) -> None:
    """Build a small corpus, then extract, train, evaluate and scan.

    The human texts are from Python's documentation, and GPT-2 generates the machine texts.

    \b
    Example:
      tda demo tda-demo
    """
    from tda.cli import main
    from tda.cli.progress import open_progress_display
    from tda.io.storage import resolve_uri
    from tda.pipeline.progress import RunProgress
    from tda.studies.demo_corpus import build_demo_corpus

    directory, start_time = resolve_uri(folder), time.monotonic()
    with open_progress_display("generating texts") as on_progress:
        on_progress(RunProgress("loading GPT-2"))
        corpus = build_demo_corpus(
            f"{directory}/texts",
            lambda done, total: on_progress(RunProgress("working", done, done / total, time.monotonic() - start_time)),
        )
    detector = f"{directory}/detector"
    for name, *arguments in (
        ("extract", corpus.labelled, "--out", f"{directory}/extraction", "--max-windows", "1"),
        ("train", f"{directory}/extraction", "--out", detector),
        ("evaluate", f"{directory}/extraction", "--detector", detector, "--out", f"{directory}/evaluation"),
        ("scan", corpus.unlabelled, "--detector", detector, "--out", f"{directory}/scan"),
    ):
        write_stdout(click.style(f"\n$ tda {name} {escape_unprintable(shlex.join(arguments))}\n", bold=True))
        command = main.commands[name]
        with command.make_context(name, arguments, context) as subcontext:
            command.invoke(subcontext)
    _print_scores(f"{directory}/scan")


def _print_scores(scan_uri: str) -> None:
    import pyarrow as pa

    from tda.pipeline.state.store import OutputDirectory

    output = OutputDirectory(scan_uri, "scores")
    table = pa.concat_tables(map(output.read_shard, output.list_shards())).sort_by([("score", "descending")])
    print_stdout("", "The scan's rows. A score above 0 predicts machine; each id contains the true label.")
    for row in table.to_pylist():
        print_stdout(f"  {row['id']:<12} {row['status'] if row['score'] is None else format(row['score'], '+6.1f')}")
