"""Tiny models with a real tokenizer, and sample requests for them."""

import shutil

import polars as pl

from metaphor.config.sweep import ModelEntry
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.engines.protocol import GenerationRequest, ReplicaSettings
from metaphor.engines.registry import open_engine
from metaphor.execution.cluster import Cluster
from metaphor.models.definitions import LocalModel, ModelConfig
from metaphor.planning.resolver import ModelResolver
from metaphor.runs.manifest import Manifest
from metaphor.tasks.prompts.catalog import resolve_prompts
from metaphor.tasks.prompts.rendering import render_layout
from tests.architectures import save_random_weights

SMOLLM_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A Phi-3 config whose RoPE factors change above 48 positions.
LONGROPE_CONFIG = {
    "original_max_position_embeddings": 48,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.1] * 16, "long_factor": [6.0] * 16},
}


def copy_tokenizer(source, directory):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, directory / name)


def save_tiny_model(model_type, directory, tokenizer_directory, seed=0, **overrides):
    save_random_weights(model_type, directory, seed, **overrides)
    copy_tokenizer(tokenizer_directory, directory)
    return directory


def save_adapter(base, directory, **options):
    """Save a LoRA adapter with random weights, and return the base model with the adapter still unmerged."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "lora_alpha": 32, "init_lora_weights": False} | options)
    peft_model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(str(base), device_map="cpu"), config)
    peft_model.save_pretrained(directory)
    return peft_model


def resolve_model(model, recorded=None, gpus=(), **options):
    """Resolve `model` for evaluation, against a manifest that has `recorded` under its name."""
    entry = ModelEntry(model=str(model), **options)
    manifest = Manifest(models={entry.name: recorded} if recorded else {})
    cluster = Cluster(gpus, "auto" if gpus else "local", planning_only=True)
    return ModelResolver(manifest, cluster).resolve_evaluated_model(entry)


def open_test_engine(source, **options):
    """Open an engine for `source`. `options` default to the Transformers engine in float32."""
    model = resolve_model(source, **{"engine": "transformers", "dtype": "float32"} | options)
    return open_engine(model, ReplicaSettings(max_request_length=4000))


def build_sample_requests(pair_count, seed=0, temperature=0.0):
    instances = load_dataset(find_cards(["sample"])[0], []).variants["met"].head(pair_count)
    return [
        GenerationRequest(prompt.instruction, text, seed, 5, temperature, (prompt.entailment_word, prompt.other_word))
        for prompt in resolve_prompts(None).values()
        for text in instances.select(render_layout(prompt)).to_series()
    ]


def make_local_model(parameters=135e6, heads=9, key_value_heads=3, **overrides):
    """Return a resolved model that has no files."""
    config = ModelConfig(
        model_type="llama",
        parameters=int(parameters),
        attention_heads=heads,
        key_value_heads=key_value_heads,
        context_length=8192,
    )
    fields = {
        "source": "owner/model",
        "is_folder": False,
        "revision": "0" * 40,
        "asked_revision": None,
        "engine": "vllm",
        "dtype": "bfloat16",
        "format": "chat",
        "template_options": {},
        "temperature": 0.3,
        "max_tokens": 5,
        "parser": "default",
        "config": config,
    }
    return LocalModel(**fields | overrides)


def read_generations(run_directory):
    return pl.read_parquet(run_directory / "generations" / "*.parquet")
