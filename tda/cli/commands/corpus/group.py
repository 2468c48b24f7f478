"""The `tda corpus` group, and its `clean` command."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

import click

from tda.cli import argument_types, options
from tda.cli.command import CommandGroup, TypedCommand
from tda.cli.commands.corpus.generate import finetune, generate, sweep
from tda.cli.commands.corpus.scrape import scrape
from tda.cli.commands.corpus.statistics import stats
from tda.cli.console import print_stdout, write_stdout
from tda.cli.label_mapping import print_label_mapping
from tda.errors import TdaError


@dataclass(frozen=True)
class CleanArgs(argument_types.LabelledInputArgs):
    out: str
    keep: tuple[str, ...]


@click.command(cls=TypedCommand)
@options.combine_options(options.LABELLED_INPUTS, options.TABLE_OUT, options.KEEP, options.LABELLED_READING)
def clean(args: CleanArgs) -> None:
    """Split articles into five-sentence passages of plain ASCII prose.

    A text without a label is treated as human. A machine text yields only its first five sentences.

    \b
    Example:
      tda corpus clean articles.jsonl --out passages.jsonl
    """
    from tda.corpus.clean import clean_documents
    from tda.corpus.documents import read_documents, write_documents
    from tda.report.tables import format_drop_counts

    uri, inputs = args.resolve_table_uri(args.out), args.build_inputs(args.keep)
    print_label_mapping(inputs)
    drop_counts: Counter[str] = Counter()
    passages = clean_documents(read_documents(args.get_paths_by_label(), inputs), drop_counts)
    first = next(passages, None)
    passage_count = write_documents(uri, chain([first], passages), args.keep, args.output_endpoint) if first else 0
    write_stdout(format_drop_counts(drop_counts))
    if not passage_count:
        raise TdaError("the inputs yield no passage, so nothing was written. The table lists the reasons.")
    print_stdout(f"{uri} contains {passage_count:,} passages.")


@click.group(cls=CommandGroup, commands=[scrape, clean, generate, sweep, finetune, stats])
def corpus() -> None:
    """Build a labelled corpus from your own articles: scrape, clean, then generate.

    \b
    Example:
      tda corpus clean articles.jsonl --out passages.jsonl
      tda corpus generate passages.jsonl --out corpus.jsonl
    """
