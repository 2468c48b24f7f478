"""The `tda corpus` commands that run or fine-tune a generator."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import click

from tda.cli import argument_types, options
from tda.cli.argument_types import LabelledReadingArgs, ResourceArgs
from tda.cli.command import TypedCommand
from tda.cli.commands.study.runner import build_workspace, report_study_result
from tda.cli.console import print_stdout, write_stdout
from tda.cli.options import CommaSeparated
from tda.corpus.generate.finetune_settings import FinetuneSettings
from tda.corpus.generate.sampling import PASSAGE_SAMPLING, SamplingSettings
from tda.defaults import get_or_default
from tda.errors import TdaError

if TYPE_CHECKING:
    from tda.corpus.generate.jobs import ContinuationJob


_SEED = options.add_override("--seed", click.IntRange(0), "Random seed.", 0)
_BASE_SAMPLING = options.combine_options(
    options.add_override("--top-p", click.FLOAT, "Probability mass for nucleus sampling.", PASSAGE_SAMPLING.top_p),
    options.add_override(
        "--max-new-tokens",
        click.INT,
        "Maximum tokens to generate after the first sentence.",
        PASSAGE_SAMPLING.max_new_tokens,
    ),
    _SEED,
)
SAMPLING_OPTIONS = options.combine_options(
    options.add_override(
        "--temperature",
        click.FLOAT,
        "Sampling temperature; below 1 favours likely tokens.",
        PASSAGE_SAMPLING.temperature,
    ),
    options.add_override(
        "--top-k", click.INT, "Sample from the N most likely tokens; 0 means all.", PASSAGE_SAMPLING.top_k
    ),
    options.add_override(
        "--repetition-penalty",
        click.FLOAT,
        "Divisor of the logits of repeated tokens; 1 means none.",
        PASSAGE_SAMPLING.repetition_penalty,
    ),
    _BASE_SAMPLING,
)
_CHAT_TEMPLATE = click.option(
    "--chat-template/--no-chat-template",
    default=True,
    help="Prompt for an article through the model's chat template, if it has one. [default: yes]",
)


@dataclass(frozen=True)
class _BaseSamplingArgs:
    """Values of `_BASE_SAMPLING`."""

    top_p: float | None
    max_new_tokens: int | None
    seed: int | None

    def build_sampling(self, defaults: SamplingSettings) -> SamplingSettings:
        return replace(
            defaults,
            top_p=get_or_default(self.top_p, defaults.top_p),
            max_new_tokens=get_or_default(self.max_new_tokens, defaults.max_new_tokens),
            seed=get_or_default(self.seed, defaults.seed),
        )


@dataclass(frozen=True)
class SamplingArgs(_BaseSamplingArgs):
    """Values of `SAMPLING_OPTIONS`."""

    temperature: float | None
    top_k: int | None
    repetition_penalty: float | None

    def build_sampling(self, defaults: SamplingSettings) -> SamplingSettings:
        return replace(
            super().build_sampling(defaults),
            temperature=get_or_default(self.temperature, defaults.temperature),
            top_k=get_or_default(self.top_k, defaults.top_k),
            repetition_penalty=get_or_default(self.repetition_penalty, defaults.repetition_penalty),
        )


@dataclass(frozen=True)
class _GenerationArgs(LabelledReadingArgs, ResourceArgs, _BaseSamplingArgs):
    out: str
    model: str
    chat_template: bool

    def build_job(self) -> ContinuationJob:
        from tda.corpus.generate.jobs import ContinuationJob

        sampling = self.build_sampling(PASSAGE_SAMPLING)
        return ContinuationJob(self.model.rstrip("/"), sampling, self.chat_template, self.output_endpoint)


@dataclass(frozen=True)
class GenerateArgs(_GenerationArgs, SamplingArgs):
    name: str | None
    work: str | None
    keep: tuple[str, ...]


@click.command(cls=TypedCommand)
@options.combine_options(options.INPUTS, options.TABLE_OUT, options.GENERATOR, SAMPLING_OPTIONS, _CHAT_TEMPLATE)
@click.option("--name", metavar="NAME", help="Value for the column `generator`. [default: the model's name]")
@options.add_work("Cache directory for the generated texts. [default: FILE.work]")
@options.combine_options(options.KEEP, options.LABELLED_READING, options.RESOURCES)
def generate(args: GenerateArgs) -> None:
    """Generate a continuation of each passage's first sentence, and write both texts as a labelled corpus.

    \b
    Example:
      tda corpus generate passages.jsonl --out corpus.jsonl
      tda corpus generate passages.jsonl --out pure.jsonl --model generator --temperature 1 --top-k 0
    """
    from tda.cli.job_runner import run_and_report
    from tda.corpus.documents import write_documents
    from tda.corpus.generate.pairing import iter_document_pairs
    from tda.encoder.models.hub import add_model_file_versions
    from tda.io.storage import join_uri
    from tda.pipeline.state.store import StateFile
    from tda.report.tables import format_drop_counts
    from tda.workflows.train.labelled import make_work_directory_name

    uri, job = args.resolve_table_uri(args.out), args.build_job()
    inputs = replace(args.build_inputs(args.keep), prune_unlisted=True)
    work_output = argument_types.open_output(args.work or f"{uri}.work", job.kind, args.output_endpoint)
    cache_name = make_work_directory_name(
        "draws", add_model_file_versions(job.requested_settings, job.generator, job.endpoint), inputs
    )
    state_file = StateFile(replace(work_output, uri=join_uri(work_output.uri, cache_name)))
    if not run_and_report(job, inputs, state_file, args.build_resources(), quiet=True).complete:
        raise click.exceptions.Exit(1)
    counts: Counter[str] = Counter()
    documents = iter_document_pairs(state_file, args.name or job.generator.rpartition("/")[2], args.keep, counts)
    write_documents(uri, documents, ["prompt", *args.keep], work_output.endpoint)
    human_count, machine_count = counts.pop("human", 0), counts.pop("machine", 0)
    write_stdout(format_drop_counts(counts))
    print_stdout(f"{uri} contains {human_count:,} human and {machine_count:,} machine passages.")
    if not machine_count:
        raise TdaError("the model generated no passage. Fix the causes in the table, or try another --model.")


@dataclass(frozen=True)
class SweepArgs(_GenerationArgs):
    temperatures: tuple[float, ...]
    top_ks: tuple[int, ...]
    passages: int


@click.command(cls=TypedCommand)
@options.INPUTS
@options.add_out("DIR", "Output directory for sweep.json, sweep.md and sweep.png.")
@options.GENERATOR
@click.option(
    "--temperatures",
    type=CommaSeparated(click.FLOAT),
    default="0.7,0.8,0.9",
    callback=options.require_values,
    metavar="X,...",
    help="Temperatures to try. [default: 0.7,0.8,0.9]",
)
@click.option(
    "--top-ks",
    type=CommaSeparated(click.INT),
    default="20,40,60",
    callback=options.require_values,
    metavar="N,...",
    help="Top-k values to try. [default: 20,40,60]",
)
@options.add_integer("--passages", 1, "Number of passages per setting.", 50)
@options.combine_options(_BASE_SAMPLING, _CHAT_TEMPLATE, options.LABELLED_READING, options.RESOURCES)
def sweep(args: SweepArgs) -> None:
    """Measure how temperature and top-k affect repetition and diversity.

    \b
    Example:
      tda corpus sweep passages.jsonl --out sweep
    """
    from tda.studies.token_graph.sweep import run_sampling_sweep

    workspace = build_workspace(args.out, args.output_endpoint, args.build_resources())
    documents = args.iter_documents(args.inputs, workspace.uri)
    result = run_sampling_sweep(workspace, documents, args.build_job(), args.temperatures, args.top_ks, args.passages)
    report_study_result(result, workspace)


@dataclass(frozen=True)
class FinetuneArgs(LabelledReadingArgs):
    out: str
    apart_from: tuple[str, ...]
    drop_overlap: bool
    model: str
    epochs: int | None
    learning_rate: float | None
    max_tokens: int | None
    seed: int | None

    def build_tuning(self) -> FinetuneSettings:
        return FinetuneSettings(
            model=self.model,
            epochs=get_or_default(self.epochs, FinetuneSettings.epochs),
            learning_rate=get_or_default(self.learning_rate, FinetuneSettings.learning_rate),
            max_tokens=get_or_default(self.max_tokens, FinetuneSettings.max_tokens),
            seed=get_or_default(self.seed, FinetuneSettings.seed),
            drop_overlap=self.drop_overlap,
        )


@click.command(cls=TypedCommand)
@options.combine_options(options.INPUTS, options.add_out("DIR", "Output directory for the model."))
@click.option(
    "--apart-from",
    multiple=True,
    required=True,
    metavar="INPUT",
    help="Classification texts from `clean` or `generate`, which the articles must not overlap. Repeatable.",
)
@click.option("--drop-overlap", is_flag=True, help="Skip articles that overlap --apart-from. [default: fail]")
@options.combine_options(
    options.GENERATOR,
    options.add_override("--epochs", click.INT, "Number of epochs.", FinetuneSettings.epochs),
    options.add_override("--learning-rate", click.FLOAT, "Peak learning rate.", FinetuneSettings.learning_rate),
    options.add_override(
        "--max-tokens", click.INT, "Maximum tokens to train on; 0 means all.", FinetuneSettings.max_tokens
    ),
    _SEED,
    options.LABELLED_READING,
)
def finetune(args: FinetuneArgs) -> None:
    """Fine-tune a generator on articles from your domain.

    \b
    Example:
      tda corpus finetune other-articles.jsonl --apart-from passages.jsonl --out generator
    """
    from tda.cli.progress import make_step_logger
    from tda.corpus.documents import read_documents
    from tda.io.rows import ReadSettings
    from tda.pipeline.options import InputSettings

    tuning, uri = args.build_tuning(), argument_types.resolve_output_uri(args.out)
    articles = args.iter_documents(args.inputs, uri)
    # tda wrote the --apart-from files, so they have the default column names.
    default_inputs = InputSettings(paths=(), read_settings=ReadSettings(labelled=True), endpoint=args.endpoint)
    classification_texts = read_documents({None: args.apart_from}, default_inputs, uri)
    from tda.corpus.generate.finetune import finetune_generator

    log_step = make_step_logger("finetune")
    summary = finetune_generator(articles, classification_texts, tuning, uri, args.output_endpoint, log_step)
    print_stdout(*str(summary).splitlines())
    print_stdout(f"Generator: {uri}")
