"""A synthetic tokenizer, models and requests, for a machine without weights, data or Polars."""

import random
import string
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from metaphor.config.sweep import Dtype, ModelEntry
from metaphor.engines.protocol import GenerationRequest
from metaphor.models.definitions import LocalModel
from metaphor.models.inspection import inspect_model

_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"
# These lengths give about the paper's 90 tokens per prompt, of which a quarter remain after prefix sharing.
_INSTRUCTION_WORDS = (15, 15, 55, 55, 110)
_rng = random.Random(0)
_WORDS = ["yes", "no", *("".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(2, 7))) for _ in range(5000))]


def make_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = ByteLevelBPETokenizer()
    text = " ".join([*_WORDS, "system user assistant Premise Hypothesis Answer"])
    tokenizer.train_from_iterator([text] * 2, 32_000, show_progress=False, special_tokens=["<unk>", "<s>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="</s>", chat_template=_TEMPLATE)


def build_local_model(model_directory: Path, dtype: Dtype) -> LocalModel:
    properties = inspect_model(ModelEntry(model=str(model_directory)), model_directory, {}, with_instruction=True)
    files = {"source": str(model_directory), "is_folder": True, "revision": "", "asked_revision": None}
    return LocalModel(
        engine="transformers", dtype=dtype, temperature=0, max_tokens=5, parser="default", **files, **properties
    )


def make_requests(count: int, *, long: bool = False, temperature: float = 0.0) -> list[GenerationRequest]:
    """Return `count` sorted requests, two per premise. With `long`, `max_tokens` ranges from 8 to 256."""
    rng = random.Random(count)

    def sample_words(min_count: int, max_count: int) -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(min_count, max_count)))

    requests = []
    for size in _INSTRUCTION_WORDS[2:3] if long else _INSTRUCTION_WORDS:
        instruction = sample_words(size, size)
        premises = [sample_words(6, 18) for _ in range(count // (2 if long else 10))]
        for premise in sorted(premises * 2):
            max_tokens = min(256, 8 + int(rng.expovariate(1 / 75))) if long else 5
            text = f"Premise: {premise}\nHypothesis: {sample_words(4, 12)}\nAnswer:"
            requests.append(GenerationRequest(instruction, text, 0, max_tokens, temperature, ("yes", "no")))
    return requests
