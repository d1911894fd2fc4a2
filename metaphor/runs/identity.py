"""Compute the hashes that identify requests, pairs and samples. Stored results depend on their exact values."""

import hashlib
import json

import numpy as np
import polars as pl

from metaphor.models.definitions import Model, Prompt, Template

# Stored responses are looked up by a hash of these keys and their values, so a key must never be renamed or removed.
# A new key must be absent from every request that an earlier release could make.
REQUEST_ID_KEYS = (
    "base",
    "connective",
    "corrections",
    "dtype",
    "engine",
    "engine_options",
    "entailment_word",
    "format",
    "instruction",
    "max_tokens",
    "other_word",
    "revision",
    "scoring",
    "seed",
    "server",
    "source",
    "temperature",
    "template_options",
    "trust_remote_code",
)


def get_request_settings(model: Model, prompt: Template, seed: int) -> dict[str, object]:
    """Return the values that a request id hashes besides the text, by their keys in `REQUEST_ID_KEYS`."""
    settings = model.get_identity() | {"seed": seed, "instruction": prompt.instruction}
    if not isinstance(prompt, Prompt):
        return settings | {"entailment_word": "", "other_word": ""}
    settings |= {"entailment_word": prompt.entailment_word, "other_word": prompt.other_word}
    optional = {"max_tokens": prompt.max_tokens, "connective": prompt.connective}
    return settings | {key: value for key, value in optional.items() if value is not None}


def compute_request_ids(model: Model, prompt: Template, seed: int, texts: pl.Series) -> pl.Series:
    """Return a BLAKE2b hash of each of `texts` together with every setting that can change its response."""
    settings = get_request_settings(model, prompt, seed)
    serialized = json.dumps({key: settings[key] for key in REQUEST_ID_KEYS if key in settings}, sort_keys=True)
    settings_hash = hashlib.blake2b(serialized.encode(), digest_size=16)

    def hash_text(text: bytes) -> str:
        state = settings_hash.copy()
        state.update(text)
        return state.hexdigest()

    chunks = (texts.slice(offset, 50_000).cast(pl.Binary).to_list() for offset in range(0, len(texts) + 1, 50_000))
    return pl.concat(pl.Series("request_id", [hash_text(text) for text in chunk], pl.String) for chunk in chunks)


def compute_pair_keys(pairs: pl.DataFrame) -> pl.Series:
    """Return a 64-bit hash of each pair's sentences, label and occurrence index, so duplicates get distinct keys."""
    columns = ("premise", "hypothesis", "gold")
    texts = pairs.select(pl.concat_str(*columns, pl.int_range(pl.len()).over(columns), separator="\x1f")).to_series()
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts.cast(pl.Binary))
    return pl.Series("pair_key", np.frombuffer(digests, "<u8"))


def compute_sample_id(keys: pl.Series) -> str:
    """Return a short hash of the pair `keys` that is independent of their order."""
    return hashlib.blake2b(keys.sort().to_numpy().astype("<u8").tobytes(), digest_size=8).hexdigest()
