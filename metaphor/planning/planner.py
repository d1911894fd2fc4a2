"""Build a sweep's plan. The cheap validations run first, and no weights are loaded."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from metaphor.config.paper import PAPER_TEMPERATURE
from metaphor.config.sweep import INTERVENTIONS, PROBES, Command, ModelEntry, Sweep
from metaphor.engines.registry import API_ENGINES, LOCAL_ENGINES
from metaphor.errors import UserError, make_unknown_name_error
from metaphor.execution.cluster import Cluster
from metaphor.models.definitions import Model, Prompt
from metaphor.planning.conflicts import validate_no_edits, validate_no_redefinitions, validate_paraphrases_complete
from metaphor.planning.paraphrases import plan_paraphrasings
from metaphor.planning.renames import RenameResolver, rename_model_entries
from metaphor.planning.resolver import ModelResolver
from metaphor.planning.variants import VariantPlanner
from metaphor.runs.manifest import Audit, Cell, Manifest
from metaphor.runs.plan import Plan
from metaphor.runs.run_directory import RunDirectory
from metaphor.schema import CLASSIFIER, MET
from metaphor.tasks.evaluate import CLASSIFIER_PROMPT
from metaphor.tasks.prompts.catalog import load_judge_prompts, resolve_prompts
from metaphor.tasks.prompts.validation import validate_prompt

log = logging.getLogger(__name__)


def plan_sweep(
    sweep: Sweep, command: Command, run_directory: RunDirectory, cluster: Cluster, *, replace: bool = False
) -> Plan:
    """Build the plan of `sweep`.

    Args:
        sweep: The validated settings.
        command: The command, which selects the stages to plan.
        run_directory: The run whose recorded definitions and samples are reused.
        cluster: The hardware, which determines each `auto` engine and dtype.
        replace: Whether to allow edited pairs, and new definitions of names that have results.

    Returns:
        The requested work items, with their instances and samples.

    Raises:
        UserError: The sweep cannot run, or conflicts with `run_directory`.
    """
    _validate_sweep(sweep, command)
    recorded, renames = run_directory.plan, RenameResolver(run_directory.plan.manifest)
    prompts = renames.resolve_prompts(resolve_prompts(sweep.prompts)) if command == "run" else {}
    variants = VariantPlanner(sweep, run_directory, command)
    resolver = ModelResolver(recorded.manifest, cluster, run_directory.plan_with_dropped.manifest)
    if not replace:
        validate_no_edits(variants.edits, run_directory)
    paraphrases = sweep.get_paraphrase_entries() if command != "audit" else []
    paraphrasings = plan_paraphrasings(paraphrases, variants, resolver, recorded.manifest.paraphrasings)
    requested = variants.get_requested_variants() if command != "paraphrase" else []
    models = renames.resolve_models(sweep.get_model_entries(), resolver) if command == "run" else {}
    sweep = rename_model_entries(sweep, renames.applied_renames)
    cells = tuple(_plan_cells(sweep, models, prompts, requested, variants))
    judge = sweep.get_judge_entry() if command != "paraphrase" else None
    manifest = Manifest(
        models=models,
        prompts={cell.prompt: prompts.get(cell.prompt, CLASSIFIER_PROMPT) for cell in cells},
        datasets=variants.variant_records,
        cells=cells,
        paraphrasings=paraphrasings,
        audits=_plan_audits(judge, requested, variants, resolver, recorded.manifest.audits) if judge else (),
        renamed={"model": renames.applied_renames},
    )
    plan = Plan(manifest, variants.collect_instances(manifest.get_work_items()), variants.samples)
    validate_paraphrases_complete(plan, run_directory)
    if not replace:
        validate_no_redefinitions(plan, run_directory)
    for name, model in models.items():
        if recorded.manifest.models.get(name, model).parser != model.parser:
            log.warning("%s: all its responses are now parsed with parser=%s.", name, model.parser)
    return plan


def _validate_sweep(sweep: Sweep, command: Command) -> None:
    if command == "paraphrase" and not sweep.paraphrases:
        raise UserError("There is nothing to generate. Name a model and a variant under `paraphrases`.")
    if command == "audit" and not sweep.judge:
        raise UserError("Give the judge with --model, or a sweep file with `judge:`.")
    if command == "run" and len(set(sweep.seeds)) > 1 and sweep.temperature is None:
        log.info("Several seeds are given, so temperature defaults to %s.", PAPER_TEMPERATURE)
    engines = ["auto", *LOCAL_ENGINES, *API_ENGINES]
    for _, entry in sweep.get_entries_with_roles():
        if entry.engine not in engines:
            raise UserError(f"{entry.name}: {make_unknown_name_error('engine', entry.engine, engines)}")


def _plan_cells(
    sweep: Sweep,
    models: dict[str, Model],
    prompts: Mapping[str, Prompt],
    requested: Sequence[tuple[str, str]],
    variants: VariantPlanner,
) -> Iterator[Cell]:
    limits = {entry.name: entry.limit for entry in sweep.get_model_entries()}
    for name, model in models.items():
        if any(sweep.seeds) and model.uses_likelihood:
            log.warning("%s is scored by likelihood, which no seed changes, so it runs once.", name)
        elif any(sweep.seeds) and not model.temperature:
            log.warning("%s does not sample, so a seed changes none of its responses. See --temperature.", name)
        model_prompts = {CLASSIFIER: CLASSIFIER_PROMPT} if model.is_classifier else prompts
        for prompt_name, prompt in model_prompts.items():
            validate_prompt(name, model, prompt_name, prompt)
            subsets = variants.select_model_subsets(requested, limits[name], name, prompt_name)
            # A probe measures a change of label, and a prompt with a connective predicts none.
            usable_subsets = [subset for subset in subsets if not (prompt.connective and subset.variant in PROBES)]
            if subsets and not usable_subsets:
                raise UserError(f"The prompt {prompt_name} predicts no label, so it has no probes. Add --variant met.")
            generates_text = not (model.is_classifier or model.uses_likelihood or prompt.connective)
            for seed, subset in product(dict.fromkeys(sweep.seeds) if generates_text else [0], usable_subsets):
                yield Cell(model=name, prompt=prompt_name, seed=seed, **dict(subset))


def _plan_audits(
    judge: ModelEntry,
    requested: Sequence[tuple[str, str]],
    variants: VariantPlanner,
    resolver: ModelResolver,
    recorded: Sequence[Audit],
) -> tuple[Audit, ...]:
    if not (judged := [(dataset, variant) for dataset, variant in requested if variant not in (MET, *INTERVENTIONS)]):
        raise UserError("There are no paraphrases to judge. Choose a variant other than met, or generate one.")
    model = resolver.resolve_auxiliary_model(
        judge, "judging", sorted(recorded, key=lambda work_item: work_item.get_key() in judged)
    )
    return tuple(
        Audit(model_name=judge.name, model=model, prompts=load_judge_prompts(), **dict(subset))
        for subset in variants.select_audit_subsets(judged, judge.limit)
    )
