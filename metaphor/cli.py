"""The command line. Libraries are imported inside the commands, to keep `--help` fast."""

import logging
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from metaphor.errors import UserError
from metaphor.runtime.garbage_collection import tune_gc_for_command
from metaphor.runtime.library_settings import silence_library_logs
from metaphor.runtime.logging import configure_logging, print_line
from metaphor.runtime.signals import handle_shutdown_signals

if TYPE_CHECKING:
    from metaphor.config.sweep import Command
    from metaphor.reporting.writer import Report

log = logging.getLogger("metaphor")

app = typer.Typer(
    help="Measure how well language models interpret metaphor.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SweepFile = Annotated[Path | None, Argument(metavar="[SWEEP.yaml]", help="A sweep file. Flags override it.")]
_MODEL_HELP = "A model name from the paper, a Hugging Face id, a directory, cohere/NAME, or a model at --base-url."
Models = Annotated[list[str] | None, Option("--model", help=_MODEL_HELP)]
Datasets = Annotated[
    list[str] | None,
    Option("--dataset", help="A built-in name, `paper`, `suite`, a data file or a dataset card. Default: sample."),
]
Variants = Annotated[
    list[str] | None,
    Option("--variant", help="met, lit, lit-mistral, probes, masked, or a generated variant. Default: met and lit."),
]
LimitOption = Annotated[int | None, Option(help="Pairs to sample from each dataset, with a fixed seed.")]
EngineOption = Annotated[str | None, Option(help="The inference engine, such as transformers or vllm. Default: auto.")]
DtypeOption = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16.")]
CallsPerMinute = Annotated[float | None, Option(help="The API rate limit. Default: 500 for Cohere, otherwise none.")]
BaseUrl = Annotated[str | None, Option(help="An OpenAI-compatible server, such as http://localhost:8000/v1.")]
ApiKeyEnv = Annotated[str | None, Option(help="The environment variable that contains the server's API key.")]
OutputDirectory = Annotated[
    str | None, Option(help="The run directory, or an s3:// or gs:// URI. Default: outputs/default.")
]
ReplaceOption = Annotated[
    bool, Option("--replace", help="Drop the results of a model, prompt or pair whose definition has changed.")
]
DryRun = Annotated[
    bool,
    Option("--dry-run", help="Print request counts, token counts and placement. Load no weights and write nothing."),
]
FixedCluster = Annotated[bool, Option("--fixed-cluster", help="Use the running nodes, and ignore the sweep's `gpus`.")]
ExecutorOption = Annotated[
    str | None, Option(help="local (this process), ray, or auto: Ray for a cluster, a GPU or vLLM. Default: auto.")
]
DeviceOption = Annotated[str | None, Option(help="auto, or cpu to ignore GPUs. Default: auto.")]
RunUri = Annotated[str, Argument(help="The run directory, or an s3:// or gs:// URI.")]


@app.command()
def run(
    sweep_file: SweepFile = None,
    models: Models = None,
    datasets: Datasets = None,
    prompts: Annotated[
        list[str] | None,
        Option(
            "--prompt",
            help="A built-in name such as cot, explain or continuation, or a file. Default: the paper's five.",
        ),
    ] = None,
    variants: Variants = None,
    limit: LimitOption = None,
    engine: EngineOption = None,
    dtype: DtypeOption = None,
    temperature: Annotated[
        float | None, Option(help="The sampling temperature. Default: 0 (greedy), or 0.3 with several seeds.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="Maximum tokens to generate per response. Default: 5.")] = None,
    scoring: Annotated[
        str | None, Option(help="generate (the default), or likelihood to compare the labels' probabilities.")
    ] = None,
    seeds: Annotated[list[int] | None, Option("--seed", help="The sampling seed. Default: 0.")] = None,
    judge: Annotated[str | None, Option(help="A model that audits the paraphrases.")] = None,
    base_url: BaseUrl = None,
    api_key_env: ApiKeyEnv = None,
    calls_per_minute: CallsPerMinute = None,
    out: OutputDirectory = None,
    replace: ReplaceOption = False,
    dry_run: DryRun = False,
    fixed_cluster: FixedCluster = False,
    executor: ExecutorOption = None,
    device: DeviceOption = None,
) -> None:
    """Evaluate models, skipping requests with a stored response. Repeat a flag to give several values."""
    _run_sweep("run", **locals())


@app.command()
def paraphrase(
    sweep_file: SweepFile = None,
    model: Annotated[str | None, Option(help=_MODEL_HELP)] = None,
    datasets: Datasets = None,
    name: Annotated[str | None, Option(help="The new variant's name, for `metaphor run --variant`.")] = None,
    kind: Annotated[
        str | None, Option(help="literal (the default), or a control: keep-metaphor or other-side.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="A template file that contains {sentence}. Default: the paper's.")
    ] = None,
    side: Annotated[
        str | None, Option(help="premise, hypothesis or both: the metaphorical side, if it is not annotated.")
    ] = None,
    limit: LimitOption = None,
    engine: EngineOption = None,
    dtype: DtypeOption = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: 0.3, as in the paper.")] = None,
    max_tokens: Annotated[
        int | None, Option(help="Maximum tokens to generate per response. Default: 100 for a local model.")
    ] = None,
    seed: Annotated[int | None, Option(help="The sampling seed. Default: 0.")] = None,
    base_url: BaseUrl = None,
    api_key_env: ApiKeyEnv = None,
    calls_per_minute: CallsPerMinute = None,
    out: OutputDirectory = None,
    replace: ReplaceOption = False,
    dry_run: DryRun = False,
    fixed_cluster: FixedCluster = False,
    executor: ExecutorOption = None,
    device: DeviceOption = None,
) -> None:
    """Paraphrase the metaphorical sentences, and save them as a new variant in the run directory."""
    _run_sweep("paraphrase", **locals())


@app.command()
def audit(
    sweep_file: SweepFile = None,
    judge: Annotated[str | None, Option("--model", help=f"The judge. {_MODEL_HELP}")] = None,
    datasets: Annotated[list[str] | None, Option("--dataset", help="Default: all in the run directory.")] = None,
    variants: Annotated[
        list[str] | None, Option("--variant", help="Default: those in the run directory, and lit with --dataset.")
    ] = None,
    limit: LimitOption = None,
    engine: EngineOption = None,
    dtype: DtypeOption = None,
    base_url: BaseUrl = None,
    api_key_env: ApiKeyEnv = None,
    calls_per_minute: CallsPerMinute = None,
    out: OutputDirectory = None,
    replace: ReplaceOption = False,
    dry_run: DryRun = False,
    fixed_cluster: FixedCluster = False,
    executor: ExecutorOption = None,
    device: DeviceOption = None,
) -> None:
    """Use a judge model to flag paraphrases that are still metaphorical or change the meaning."""
    _run_sweep("audit", **locals())


@app.command()
def data(
    datasets: Datasets = None,
    balanced: Annotated[
        bool,
        Option("--balanced", help="Write a subset in which overlap and length do not predict the label, and its card."),
    ] = False,
    out: Annotated[str, Option(help="The output directory.")] = "outputs/data",
) -> None:
    """Write the datasets to instances.parquet, and print their sizes and the paper's Table 3."""
    from metaphor.analysis.surface import add_surface_features, summarize_surface_features
    from metaphor.data.card import find_cards
    from metaphor.pipeline import commands
    from metaphor.reporting.terminal import print_table

    names = datasets or ["sample"]
    instances = commands.export_instances(names, out, balanced=balanced)
    print_table(
        "Mean Levenshtein distance and sentence length (Table 3)",
        summarize_surface_features(add_surface_features(instances)),
    )
    print_table("Pairs per variant", instances.group_by("variant", maintain_order=True).len("pairs"))
    print_line("")
    for card in find_cards(names):
        if card.credit:
            print_line(f"{card.name}: {card.credit}. License: {card.licence or 'none stated'}. {card.url or ''}")
    print_line(f"Written to {out}/instances.parquet" + (", with a dataset card in README.md" if balanced else ""))


@app.command()
def download(
    sweep_file: SweepFile = None,
    models: Models = None,
    datasets: Datasets = None,
    variants: Variants = None,
    out: OutputDirectory = None,
) -> None:
    """Download a sweep's datasets and model weights for offline use."""
    from metaphor.config.sweep import build_sweep
    from metaphor.pipeline import commands

    commands.download_sweep(
        build_sweep(sweep_file, {"models": models, "datasets": datasets, "variants": variants, "out": out})
    )


@app.command()
def report(
    run: RunUri,
    models: Annotated[list[str] | None, Option("--model", help="Report only these models, in this order.")] = None,
    prompts: Annotated[list[str] | None, Option("--prompt")] = None,
    datasets: Annotated[list[str] | None, Option("--dataset")] = None,
    out: Annotated[
        str | None, Option(help="The output directory. Default: RUN, or RUN/selection for a subset.")
    ] = None,
) -> None:
    """Analyze a run's predictions.parquet, and write its tables, figures and report.html."""
    from metaphor.pipeline import commands

    _print_report(commands.generate_report(run, models or (), prompts or (), datasets or (), out))


@app.command()
def status(run: RunUri) -> None:
    """Count each model's completed, failed and pending requests."""
    from metaphor.pipeline import commands
    from metaphor.reporting.terminal import print_table

    print_table("Requests", commands.get_status(run))


@app.command()
def merge(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="The source run directories.")],
    out: Annotated[str, Option(help="The destination run directory, new or existing.")],
) -> None:
    """Copy the results of several run directories into one. No model is loaded."""
    from metaphor.pipeline import editing

    _print_report(editing.merge_runs(runs, out))


@app.command()
def drop(
    run: RunUri,
    models: Annotated[list[str] | None, Option("--model", help="A model's name in the tables.")] = None,
    prompts: Annotated[list[str] | None, Option("--prompt")] = None,
    datasets: Annotated[list[str] | None, Option("--dataset")] = None,
) -> None:
    """Remove the results that match all the given options from the tables. Their responses remain stored."""
    from metaphor.pipeline import editing

    _print_report(editing.drop_results(run, models or (), prompts or (), datasets or ()))


@app.command()
def rename(
    run: RunUri,
    old: Annotated[str, Argument(help="The name of a model, prompt, dataset or generated variant.")],
    new: Annotated[str, Argument(help="The new name.")],
) -> None:
    """Rename a model, prompt, dataset or generated variant."""
    from metaphor.pipeline import editing

    _print_report(editing.rename_definition(run, old, new))


def _run_sweep(
    command: Command, sweep_file: Path | None, replace: bool, dry_run: bool, fixed_cluster: bool, **flags: Any
) -> None:
    """Run `command` and print its results. Each key of `flags` is the sweep setting that it overrides."""
    from metaphor.config.sweep import build_audit_sweep, build_paraphrase_sweep, build_sweep
    from metaphor.pipeline.runner import Runner
    from metaphor.reporting import terminal
    from metaphor.runs import paths

    builders = {"run": build_sweep, "paraphrase": build_paraphrase_sweep, "audit": build_audit_sweep}
    sweep = builders[command](sweep_file, flags | {"gpus": () if fixed_cluster else None})
    runner = Runner(sweep, command, replace=replace)
    if dry_run:
        terminal.print_table("Dry run: token counts cover the pending requests", runner.dry_run())
        return
    result = runner.run()
    store = runner.run_directory.store
    for name in dict.fromkeys(entry.name for entry in sweep.paraphrases if command != "audit"):
        terminal.print_rewrites(name, store.read_table(paths.get_rewrites_path(name)))
        print_line(f"The pairs are in {store.uri}/{paths.get_paraphrases_path(name)}.")
    if sweep.judge and command != "paraphrase":
        terminal.print_flags(store.read_table(paths.AUDIT))
    _print_report(result.report)
    if result.failed_count:
        log.error("%s requests failed. The other responses are saved.", f"{result.failed_count:,}")
        raise typer.Exit(1)


def _print_report(report_result: Report | None) -> None:
    if report_result is None:
        return
    from metaphor.reporting.narrative.warnings import list_terminal_notes
    from metaphor.reporting.terminal import print_accuracy, print_masking, print_option_order, print_summary

    print_accuracy(report_result.study.accuracy, report_result.study.probes)
    print_masking(report_result.study.masking)
    print_option_order(report_result.study.order_effects)
    print_line("\n".join(["", *list_terminal_notes(report_result.study)]))
    print_summary(report_result.study)
    print_line(f"\nOutputs are in {report_result.uri}: open report.html there.")
    report_result.raise_for_errors()


def main(*leading_arguments: str) -> None:
    """Run the command line on `leading_arguments` followed by `sys.argv[1:]`. Log messages and errors go to stderr."""
    with tune_gc_for_command(), configure_logging(), silence_library_logs():
        try:
            with handle_shutdown_signals(is_exiting=True):
                app([*leading_arguments, *sys.argv[1:]], prog_name="metaphor")
        except KeyboardInterrupt:
            sys.exit(130)
        except UserError as error:
            log.error("Error: %s", error)
            sys.exit(2)
        except Exception:
            log.error("%s", traceback.format_exc().rstrip())  # The interpreter's own traceback is not sanitized.
            sys.exit(1)
