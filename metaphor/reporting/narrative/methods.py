"""A methods paragraph for a paper, and the BibTeX entries that it needs."""

import re
from collections import Counter
from collections.abc import Iterator
from importlib import metadata, resources

import polars as pl

from metaphor.analysis.probes import SHARED_WORDS
from metaphor.analysis.study import Study
from metaphor.models.definitions import Checkpoint, LocalModel, Model
from metaphor.reporting.narrative.caveats import list_caveats
from metaphor.reporting.narrative.masking_findings import MASKING_METHOD
from metaphor.reporting.narrative.notes import get_name_notes
from metaphor.reporting.narrative.phrases import format_list, pluralize_noun
from metaphor.reporting.narrative.summary import describe_scope
from metaphor.runs.manifest import Manifest, hash_model
from metaphor.schema import CLASSIFIER

_SHARED_WORDS_METHOD = (
    "To test for an effect of shared words, we add to the premise a sentence that only lists the hypothesis's other "
    "words (echo), and compare the rate of entailed answers with that for a list of unrelated words (decoy)."
)


def get_package_version() -> str:
    return metadata.version("metaphor-eval")


def build_methods_paragraph(study: Study) -> str:
    return " ".join(_describe_methods(study))


def build_bibtex(study: Study) -> str:
    """Return the entries for the paper and for the built-in datasets in `study`."""
    cited_names = {"paper", *study.instances["dataset"].unique()}
    text = resources.files("metaphor.reporting.narrative").joinpath("references.bib").read_text(encoding="utf-8")
    # A comment above each entry lists the datasets that it covers.
    entries = re.findall(r"^% (.+)\n((?:.+\n)+)", text, re.MULTILINE)
    return "\n".join(entry for names, entry in entries if cited_names & set(names.split()))


def _describe_methods(study: Study) -> Iterator[str]:
    manifest = study.manifest
    yield (
        "We follow Sanchez-Bayona and Agerri (2025), and analyze the results with metaphor-eval "
        f"{get_package_version()}."
    )
    if versions := {invocation.packages.get("metaphor-eval") for invocation in manifest.invocations.values()} - {None}:
        yield f"The models were run with version {format_list(sorted(map(str, versions)))}."
    sizes = study.instances.group_by("dataset", maintain_order=True).agg(pl.col("pair_id").n_unique())
    datasets = format_list(f"{dataset} ({size:,} pairs)" for dataset, size in sizes.rows())
    variants = study.instances["variant"].unique(maintain_order=True)
    yield f"We use {datasets}, in the {pluralize_noun('variant', len(variants))} {format_list(variants)}."
    models = study.predictions.group_by("model", maintain_order=True).agg(
        pl.col("prompt").unique(maintain_order=True), pl.col("seed").n_unique()
    )
    for name, prompts, seed_count in models.collect().rows():
        yield _describe_model(name, manifest.models.get(name), prompts, seed_count)
    yield from _describe_servers(manifest)
    yield from get_name_notes(study.accuracy)
    yield from (caveat.text for caveat in list_caveats(study) if caveat.datasets and not caveat.models)
    yield (
        "Unparsed responses count as incorrect, and failed requests are excluded. A dataset's best baseline is the "
        "highest-scoring of the majority label and, where the sample allows, cross-validated logistic regressions on "
        "overlap and length, on the hypothesis's words and on the premise's words."
    )
    if SHARED_WORDS in study.probes["probe"]:
        yield _SHARED_WORDS_METHOD
    if study.masking.height:
        yield MASKING_METHOD
    yield from (describe_scope(ranking) for ranking in study.rankings if ranking.table.height)
    yield (
        "We report 95% confidence intervals, clustered by groups of pairs that share a sentence. Models are compared "
        "by paired, clustered t tests, with Holm's correction over all pairs of models."
    )


def _describe_servers(manifest: Manifest) -> Iterator[str]:
    """Yield sentences on the servers of each API model, and on the parameters that they did not apply."""
    usages = [usage for invocation in manifest.invocations.values() for usage in invocation.work.values()]
    for name, model in dict([*manifest.get_auxiliary_models(), *manifest.models.items()]).items():
        if model.is_local:
            continue
        model_hash = hash_model(model)
        model_usages = [usage for usage in usages if usage.model_hash == model_hash]
        response_count = sum(usage.answered for usage in model_usages)
        server_counts = sum((Counter(usage.served_by) for usage in model_usages), Counter[str]())
        drop_counts = sum((Counter(usage.dropped_parameters) for usage in model_usages), Counter[str]())
        if len(server_counts) > 1:
            servers = "; ".join(f"{server} ({count:,})" for server, count in server_counts.items())
            yield f"The answers of {name} come from several models, providers or fingerprints: {servers}."
        for count in dict.fromkeys(drop_counts.values()):
            parameters = format_list(parameter for parameter in drop_counts if drop_counts[parameter] == count)
            yield f"For {count:,} of {response_count:,} answers, the server of {name} did not apply {parameters}."


def _describe_checkpoint(checkpoint: LocalModel | Checkpoint) -> str:
    if checkpoint.is_folder:
        return f"a local directory, fingerprint {checkpoint.revision}"
    return f"{checkpoint.source}, revision {checkpoint.revision}"


def _describe_model(name: str, model: Model | None, prompts: list[str], seed_count: int) -> str:
    prompting = "as a classifier" if prompts == [CLASSIFIER] else f"with {format_list(prompts)}"
    if model is None:
        return f"{name} was run {prompting}, under settings that the run directory does not record."
    settings = [f"{model.format} format"]
    if model.is_local:
        adapter = f"an adapter on {_describe_checkpoint(model.base)}" if model.base else None
        quantization = f"quantized with {model.config.quantisation}" if model.config.quantisation else None
        details = [_describe_checkpoint(model), adapter, model.dtype, quantization, f"{model.engine} engine"]
        source = ", ".join(filter(None, details))
        settings += [f"{key}={value}" for key, value in model.template_options.items()]
    else:
        source = f"{model.source}, through an API that states no revision or dtype"
    if model.is_classifier:
        return f"{name} ({source}) was run {prompting}."
    if prompts == ["continuation"]:
        return f"{name} ({source}) was scored by likelihood {prompting}, with no chat template, decoding or parser."
    if model.uses_likelihood:
        settings.append("labels scored by likelihood, so no decoding or parser")
    else:
        settings.append(f"sampling at temperature {model.temperature:g}" if model.temperature else "greedy decoding")
        settings += [f"max_tokens {model.max_tokens} unless a prompt sets its own", f"the {model.parser} parser"]
    if seed_count > 1:
        settings.append(f"{seed_count} seeds")
    return f"{name} ({source}) was run {prompting}, using {format_list(settings)}."
