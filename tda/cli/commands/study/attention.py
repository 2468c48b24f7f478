"""The `tda study` commands that reproduce the paper on the topology of attention maps."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import click

from tda.cli import options
from tda.cli.argument_types import BaselineArgs, LabelledInputArgs, ListingArgs, ResourceArgs
from tda.cli.command import TypedCommand
from tda.cli.commands.study.runner import build_workspace, report_study_result
from tda.cli.options import CommaSeparated
from tda.defaults import get_or_default
from tda.detectors.methods.settings import BaselineSettings
from tda.encoder.settings import DEFAULT_ENCODER, MIN_WINDOW_TOKENS
from tda.studies.attention.settings import (
    ENCODERS,
    FIRST_WINDOW,
    METHOD_TITLES,
    PAPER_BUDGET,
    UNSEEN_GENERATORS,
    ExperimentBudget,
    SplitSizes,
)

if TYPE_CHECKING:
    from tda.studies.attention.data import StudyData


def _parse_sizes(
    _context: click.Context, _parameter: click.Parameter, sizes: tuple[int, ...] | None
) -> SplitSizes | None:
    if sizes is not None and len(sizes) != len(SplitSizes._fields):
        raise click.BadParameter(f"expected three numbers: train, validation and test; got {len(sizes)}.")
    return SplitSizes(*sizes) if sizes else None


def _resolve_encoders(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    return options.require_values(context, parameter, options.resolve_model_paths(context, parameter, names))


def _add_sizes(flag: str, name: str, unit: str, default: SplitSizes) -> options.Decorator:
    return click.option(
        flag,
        name,
        type=CommaSeparated(click.IntRange(1)),
        callback=_parse_sizes,
        metavar="N,N,N",
        help=f"Maximum {unit} in the train, validation and test splits. [default: {','.join(map(str, default))}]",
    )


def _add_methods(*defaults: str) -> options.Decorator:
    return options.combine_options(
        click.option(
            "--methods",
            type=CommaSeparated(click.Choice(list(METHOD_TITLES), case_sensitive=False)),
            default=",".join(defaults or METHOD_TITLES),
            callback=options.require_values,
            metavar="NAME,...",
            help=f"Methods to compare: any of {', '.join(METHOD_TITLES)}. "
            f"[default: {','.join(defaults) or 'every method'}]",
        ),
        options.add_override(
            "--finetune-texts",
            click.IntRange(0),
            "Number of texts to fine-tune on; 0 means all.",
            ExperimentBudget.finetune_texts,
        ),
        options.add_override(
            "--slor-texts",
            click.IntRange(0),
            "Number of texts to fit SLOR on; 0 means all.",
            ExperimentBudget.slor_texts,
        ),
        options.add_baselines(),
    )


def _add_filter(name: str, description: str) -> options.Decorator:
    return click.option(f"--{name}", f"{name}s", multiple=True, metavar="NAME", help=f"{description} Repeatable.")


_STUDY = options.combine_options(
    options.add_out("DIR", "Output directory for the JSON, table and figure. Studies in one directory share a cache."),
    click.option("--paper", is_flag=True, help="Use the paper's sample sizes and grids. This needs a GPU, or days."),
    options.add_encoder(f"BERT-family encoder: a Hub name or a directory. [default: {DEFAULT_ENCODER}]"),
)
_TEXTS = options.combine_options(
    options.LABELLED_INPUTS,
    _STUDY,
    options.GENERATOR,
    _add_filter("domain", "Use only the rows of this domain."),
    _add_filter("generator", "Use only the machine texts of this generator."),
    _add_filter("decoding", "Use only the machine texts of this decoding method."),
)
_SPLITS = options.combine_options(
    _TEXTS,
    click.option(
        "--test", multiple=True, metavar="INPUT", help="Labelled input to use in full as test data. Repeatable."
    ),
    _add_sizes("--sizes", "sizes", "texts per class", ExperimentBudget.sizes),
)
_SAMPLE_SIZES = _add_sizes(
    "--sample-sizes", "sample_sizes", "texts per class of the subsample", ExperimentBudget.small_sizes
)
_TIMED_TEXTS = options.add_integer("--timed-texts", 0, "Number of texts for timing; 0 disables timing.", 16)
_RUNTIME = options.combine_options(options.LABELLED_READING, options.RESOURCES)


@dataclass(frozen=True)
class _StudyArgs(ListingArgs, ResourceArgs):
    """Values of `_STUDY`. Subclasses extend `build_budget` with their options."""

    out: str
    paper: bool
    encoder: str | None

    def build_budget(self) -> ExperimentBudget:
        return PAPER_BUDGET if self.paper else ExperimentBudget()


@dataclass(frozen=True)
class _TextStudyArgs(_StudyArgs, LabelledInputArgs):
    """Values of `_TEXTS` and `_RUNTIME`."""

    model: str
    domains: tuple[str, ...]
    generators: tuple[str, ...]
    decodings: tuple[str, ...]

    def get_test_paths(self) -> tuple[str, ...]:
        return ()

    def build_data(self) -> StudyData:
        from tda.studies.attention.data import StudyData
        from tda.studies.attention.samples import SampleFilter

        return StudyData(
            build_workspace(self.out, self.output_endpoint, self.build_resources()),
            self.get_paths_by_label(),
            self.get_test_paths(),
            self.build_inputs(),
            SampleFilter(domains=self.domains, generators=self.generators, decodings=self.decodings),
            self.model,
            self.encoder or DEFAULT_ENCODER,
            self.build_budget().sizes,
        )


@dataclass(frozen=True)
class _SplitStudyArgs(_TextStudyArgs):
    """Values of `_SPLITS`."""

    test: tuple[str, ...]
    sizes: SplitSizes | None

    def get_test_paths(self) -> tuple[str, ...]:
        return self.test

    def build_budget(self) -> ExperimentBudget:
        budget = super().build_budget()
        return replace(budget, sizes=get_or_default(self.sizes, budget.sizes))


@dataclass(frozen=True)
class _MethodStudyArgs(_TextStudyArgs, BaselineArgs):
    """Values of `_add_methods`."""

    methods: tuple[str, ...]
    finetune_texts: int | None
    slor_texts: int | None

    def build_budget(self) -> ExperimentBudget:
        budget = super().build_budget()
        return replace(
            budget,
            finetune_texts=get_or_default(self.finetune_texts, budget.finetune_texts),
            slor_texts=get_or_default(self.slor_texts, budget.slor_texts),
            baselines=self.build_baseline_settings(budget.baselines),
        )


@dataclass(frozen=True)
class _SubsampleStudyArgs(_MethodStudyArgs):
    """Values of `_SAMPLE_SIZES`."""

    sample_sizes: SplitSizes | None

    def build_budget(self) -> ExperimentBudget:
        budget = super().build_budget()
        return replace(budget, small_sizes=get_or_default(self.sample_sizes, budget.small_sizes))


@dataclass(frozen=True)
class DetectionArgs(_SplitStudyArgs, _MethodStudyArgs):
    name: str
    timed_texts: int


@click.command(cls=TypedCommand)
@_SPLITS
@click.option("--name", default="texts", metavar="NAME", help="Dataset name in the result table. [default: texts]")
@options.combine_options(_add_methods(), _TIMED_TEXTS, _RUNTIME)
def detection(args: DetectionArgs) -> None:
    """Compare the topological features with the baselines: the paper's table 2.

    If the inputs have no machine texts, --model generates them.

    \b
    Example:
      tda study detection --human webtext.jsonl --test held-out.jsonl --name WebText --out study
    """
    from tda.studies.attention.detection import run_detection_study

    data = args.build_data()
    result = run_detection_study(data, args.build_budget(), args.name, args.methods, args.timed_texts)
    report_study_result(result, data.workspace)


@dataclass(frozen=True)
class GeneratorsArgs(_SplitStudyArgs, _MethodStudyArgs):
    unseen: tuple[str, ...]
    unseen_models: tuple[str, ...]
    unseen_texts: int | None

    def build_budget(self) -> ExperimentBudget:
        budget = super().build_budget()
        return replace(budget, unseen_texts=get_or_default(self.unseen_texts, budget.unseen_texts))


@click.command(cls=TypedCommand)
@_SPLITS
@click.option("--unseen", multiple=True, metavar="INPUT", help="Input with texts of other generators. Repeatable.")
@click.option(
    "--unseen-models",
    type=CommaSeparated(click.STRING),
    default=",".join(UNSEEN_GENERATORS),
    callback=options.resolve_model_paths,
    metavar="NAME,...",
    help="Models that generate test texts by pure sampling; '' means none. [default: GPT-2 Medium and Large]",
)
@options.add_override(
    "--unseen-texts", click.IntRange(1), "Maximum texts per unseen generator.", ExperimentBudget.unseen_texts
)
@options.combine_options(_add_methods(), _RUNTIME)
def generators(args: GeneratorsArgs) -> None:
    """Test every method on generators that it was not trained on: the paper's figure 2.

    \b
    Example:
      tda study generators --human webtext.jsonl --unseen xl-1542M.test.jsonl --out study
    """
    from tda.studies.attention.generators import run_generator_study

    data = args.build_data()
    result = run_generator_study(data, args.build_budget(), args.methods, args.unseen_models, args.unseen)
    report_study_result(result, data.workspace)


@dataclass(frozen=True)
class EncodersArgs(_SplitStudyArgs, _SubsampleStudyArgs):
    encoders: tuple[str, ...]


@click.command(cls=TypedCommand)
@_SPLITS
@click.option(
    "--encoders",
    type=CommaSeparated(click.STRING),
    default=",".join(ENCODERS),
    callback=_resolve_encoders,
    metavar="NAME,...",
    help="Encoders to compare. [default: BERT, DistilBERT and RoBERTa]",
)
@options.combine_options(
    _SAMPLE_SIZES, _add_methods("cls", "graph", "barcode", "pattern", "all", "all+hidden"), _RUNTIME
)
def encoders(args: EncodersArgs) -> None:
    """Compare encoders on a subsample of the same texts.

    \b
    Example:
      tda study encoders --human webtext.jsonl --out study
    """
    from tda.studies.attention.comparisons import run_encoder_study

    data = args.build_data()
    report_study_result(run_encoder_study(data, args.build_budget(), args.methods, args.encoders), data.workspace)


@click.command(cls=TypedCommand)
@options.combine_options(_TEXTS, _SAMPLE_SIZES, _add_methods("tfidf", "all", "all+hidden"), _RUNTIME)
def decoding(args: _SubsampleStudyArgs) -> None:
    """Train and test on every pair of decoding methods.

    The column "decoding" gives each machine text's method. Without machine texts, samples are generated with four
    methods.

    \b
    Example:
      tda study decoding --human webtext.jsonl --out study
    """
    from tda.studies.attention.comparisons import run_decoding_study

    data = args.build_data()
    report_study_result(run_decoding_study(data, args.build_budget(), args.methods), data.workspace)


@dataclass(frozen=True)
class H0Args(_SplitStudyArgs):
    timed_texts: int


@click.command(cls=TypedCommand)
@options.combine_options(_SPLITS, _TIMED_TEXTS, _RUNTIME)
def h0(args: H0Args) -> None:
    """Measure the shift of the H0 sum, and the contribution of cycles and H1: the paper's figures 4 and 5.

    \b
    Example:
      tda study h0 --human webtext.jsonl --out study
    """
    from tda.studies.attention.h0_shift import run_h0_study

    data = args.build_data()
    report_study_result(run_h0_study(data, args.build_budget(), args.timed_texts), data.workspace)


@dataclass(frozen=True)
class SlorArgs(_SplitStudyArgs):
    texts: int
    window_tokens: int
    slor_passes: int


@click.command(cls=TypedCommand)
@_SPLITS
@options.add_integer("--texts", 3, "Number of texts to compare on.", 50)
@click.option(
    "--window-tokens",
    type=click.IntRange(MIN_WINDOW_TOKENS, FIRST_WINDOW.tokens),
    default=FIRST_WINDOW.tokens,
    metavar="N",
    help=f"Maximum tokens per text. The cost of exact SLOR is quadratic in it. [default: {FIRST_WINDOW.tokens}]",
)
@options.add_integer("--slor-passes", 1, "Masked forward passes for the estimate.", BaselineSettings.slor_passes)
@_RUNTIME
def slor(args: SlorArgs) -> None:
    """Compare exact SLOR with its estimate from a few masked forward passes.

    \b
    Example:
      tda study slor --human webtext.jsonl --out study
    """
    from tda.studies.attention.slor_agreement import run_slor_study

    data = args.build_data()
    report_study_result(run_slor_study(data, args.slor_passes, args.texts, args.window_tokens), data.workspace)


@dataclass(frozen=True)
class ProbingArgs(_StudyArgs):
    tasks: tuple[str, ...]
    sizes: SplitSizes | None


@click.command(cls=TypedCommand)
@options.INPUTS
@_STUDY
@click.option(
    "--tasks", type=CommaSeparated(click.STRING), default="", metavar="NAME,...", help="Tasks to run. [default: all]"
)
@_add_sizes("--sizes", "sizes", "sentences per task", ExperimentBudget.probe_sizes)
@options.combine_options(options.LISTING, options.RESOURCES)
def probing(args: ProbingArgs) -> None:
    """Probe each head's output, graph features and barcode features: the paper's figure 3.

    An input is a SentEval task file, or a treebank in CoNLL-U or bracket format, from which six tasks are derived.

    \b
    Example:
      tda study probing SentEval/data/probing/ --out study
    """
    from tda.studies.attention.probing import run_probing_study

    workspace = build_workspace(args.out, args.output_endpoint, args.build_resources())
    encoder, sizes = args.encoder or DEFAULT_ENCODER, get_or_default(args.sizes, args.build_budget().probe_sizes)
    report_study_result(
        run_probing_study(workspace, args.build_inputs(), encoder, sizes, args.tasks, args.cpus), workspace
    )


STUDIES = (detection, generators, encoders, decoding, h0, slor, probing)
