"""The `tda study gcn` command, which reproduces the paper on token graphs."""

from dataclasses import dataclass, replace

import click

from tda.cli import options
from tda.cli.argument_types import LabelledReadingArgs, ResourceArgs
from tda.cli.command import TypedCommand
from tda.cli.commands.corpus.generate import SAMPLING_OPTIONS, SamplingArgs
from tda.cli.commands.study.runner import build_workspace, report_study_result
from tda.cli.options import CommaSeparated
from tda.defaults import get_or_default
from tda.extras import require_modules
from tda.studies.token_graph.settings import GCN_STUDY_TITLES, GcnStudyDesign


@dataclass(frozen=True)
class GcnArgs(LabelledReadingArgs, SamplingArgs, ResourceArgs):
    out: str
    generator_articles: tuple[str, ...]
    methods: tuple[str, ...]
    gcn_encoder: str | None
    encoder: str | None
    passages: int | None
    epochs: int | None
    model: str
    max_tokens: int | None

    def build_design(self) -> GcnStudyDesign:
        """Return the study's settings. `epochs` applies to the GCN, and not to fine-tuning the generator."""
        defaults = GcnStudyDesign()
        tuning = replace(
            defaults.tuning,
            model=self.model,
            max_tokens=get_or_default(self.max_tokens, defaults.tuning.max_tokens),
            seed=get_or_default(self.seed, defaults.tuning.seed),
        )
        return GcnStudyDesign(
            passages=get_or_default(self.passages, defaults.passages),
            methods=self.methods,
            encoder=get_or_default(self.encoder, defaults.encoder),
            gcn_encoder=get_or_default(self.gcn_encoder, defaults.gcn_encoder),
            epochs=get_or_default(self.epochs, defaults.epochs),
            sampling=self.build_sampling(defaults.sampling),
            tuning=tuning,
        )


@click.command(cls=TypedCommand)
@options.INPUTS
@options.add_out("DIR", "Output directory for the JSON, table and figure, corpora/ and detectors/.")
@click.option(
    "--generator-articles",
    multiple=True,
    metavar="INPUT",
    help="Articles to fine-tune the generator on. Repeatable. [default: a held-out subset of the inputs]",
)
@click.option(
    "--methods",
    type=CommaSeparated(click.Choice(list(GCN_STUDY_TITLES), case_sensitive=False)),
    default=",".join(GcnStudyDesign.methods),
    callback=options.require_values,
    metavar="NAME,...",
    help=f"Methods to compare: any of {', '.join(GCN_STUDY_TITLES)}. [default: {','.join(GcnStudyDesign.methods)}]",
)
@click.option(
    "--gcn-encoder",
    callback=options.resolve_model_paths,
    metavar="NAME",
    help=f"Encoder for the GCN. [default: {GcnStudyDesign.gcn_encoder}]",
)
@options.combine_options(
    options.add_encoder(f"Encoder for the other methods. [default: {GcnStudyDesign.encoder}]"),
    options.add_override("--passages", click.IntRange(10), "Number of passages per class.", GcnStudyDesign.passages),
    options.add_override("--epochs", click.IntRange(1), "Maximum epochs for the GCN.", GcnStudyDesign.epochs),
    options.GENERATOR,
    options.add_override(
        "--max-tokens", click.INT, "Maximum tokens to fine-tune on; 0 means all.", GcnStudyDesign.tuning.max_tokens
    ),
    SAMPLING_OPTIONS,
    options.LABELLED_READING,
    options.RESOURCES,
)
def gcn(args: GcnArgs) -> None:
    """Run the token-graph paper's two experiments on your human articles.

    One experiment uses a base generator, and the other a fine-tuned generator.

    \b
    Example:
      tda study gcn articles.jsonl --out study
    """
    require_modules("this study", "yake")
    design = args.build_design()
    workspace = build_workspace(args.out, args.output_endpoint, args.build_resources())
    articles = list(args.iter_documents(args.inputs, workspace.uri))
    generator_articles = list(args.iter_documents(args.generator_articles, workspace.uri))
    from tda.studies.token_graph.experiments import run_gcn_study

    report_study_result(run_gcn_study(workspace, articles, generator_articles, design), workspace)
