"""The `tda corpus stats` command."""

import json
from dataclasses import dataclass

import click

from tda.cli import argument_types, options
from tda.cli.command import TypedCommand
from tda.cli.console import print_stderr, write_stdout
from tda.cli.label_mapping import print_label_mapping
from tda.errors import UsageError
from tda.extras import require_modules


@dataclass(frozen=True)
class StatsArgs(argument_types.LabelledInputArgs):
    out: str | None
    as_json: bool


@click.command(cls=TypedCommand)
@options.LABELLED_INPUTS
@options.add_out("DIR", "Output directory for statistics.json and statistics.md.", required=False)
@options.add_json("Print JSON instead of tables.")
@options.LABELLED_READING
def stats(args: StatsArgs) -> None:
    """Count words, list keywords, and warn if length or formatting alone predicts the label.

    \b
    Example:
      tda corpus stats corpus.jsonl
      tda corpus stats --human passages.jsonl --machine generated.jsonl --out stats
    """
    paths_by_label = args.get_paths_by_label()
    require_modules("tda corpus stats", "yake")
    from tda.corpus.documents import exclude_output, read_documents
    from tda.io.storage import get_storage, join_uri
    from tda.report.corpus_statistics import corpus_statistics
    from tda.report.tables import Table

    inputs, output_uris = args.build_inputs(), []
    if args.out:
        directory = argument_types.resolve_output_uri(args.out)
        output_uris = [join_uri(directory, name) for name in ("statistics.json", "statistics.md")]
    for uri in output_uris:
        inputs = exclude_output(uri, inputs)
    print_label_mapping(args.build_inputs())
    result = corpus_statistics(read_documents(paths_by_label, inputs))
    if not result.columns:
        raise UsageError("no row has any text. Check the inputs and --text-key.")

    json_text = f"{json.dumps(result.to_json(), indent=1, allow_nan=False)}\n"
    tables = result.tables()
    warnings = [Table("Warnings", ["Warning"], [[warning] for warning in result.warnings])] if result.warnings else []
    markdown = "\n".join(table.to_markdown() for table in tables + warnings)
    for uri, content in zip(output_uris, (json_text, markdown), strict=False):
        get_storage(uri, args.output_endpoint).write(uri, content.encode())
    write_stdout(json_text if args.as_json else "\n".join(table.to_markdown() for table in tables))
    for warning in result.warnings:
        print_stderr(f"Warning: {warning}")
    if output_uris:
        print_stderr(f"Results: {', '.join(output_uris)}")
