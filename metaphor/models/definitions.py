"""Fully resolved models and prompts, as a run directory records them."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, JsonValue, Tag

from metaphor.config.sweep import Dtype, Format, Parser, Scoring
from metaphor.config.urls import redact_path

DEFAULT_LABEL_MAX_TOKENS = 5

# A model that does not generate has these fixed settings, so that a sweep's do not change its request ids.
NO_GENERATION_SETTINGS = {"temperature": 0.0, "max_tokens": 1}

# Earlier releases prompted or computed some models wrongly. A correction is part of the identity of each model that it
# affects, so that the model's requests are run again. Each value is the reason shown to the user.
COMPUTATION_CORRECTIONS = {
    "float32-logits": "vLLM rounded its logits to the model's dtype, and now computes them in float32",
    "longrope": "its LongRoPE factors depended on the other prompts of the run, and now depend on each prompt alone",
}
CORRECTIONS = {
    **COMPUTATION_CORRECTIONS,
    "end-token": "its tokenizer appends an EOS token to every prompt, and that token is now removed",
    "chat-template": "its chat template is in a processor's file, which is now read",
    "server": "its base_url is now part of each request id",
}


class RecordedModel(BaseModel):
    """The base class of everything that a run directory stores as JSON. Unknown keys are ignored."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class ModelConfig(RecordedModel):
    """A model's architecture and size, from its `config.json`."""

    model_type: str
    is_classifier: bool = False
    classes: tuple[str, ...] = ()  # A classifier's class names.
    parameters: int
    attention_heads: int | None
    key_value_heads: int | None
    context_length: int
    is_encoder_decoder: bool = False
    # The model's class, if its attention is not pluggable. vLLM's Transformers backend cannot run such a class.
    rigid_architecture: str | None = None
    intermediate_size: int | None = None
    quantisation: str | None = None  # The `quant_method` of a quantized checkpoint.
    weight_bytes: int | None = None  # The size of a quantized checkpoint's weight files.
    has_text_config: bool = False  # Whether the language model has a nested config, as in a multimodal model.
    longrope_threshold: int | None = None  # A longer sequence uses LongRoPE's long factors.


class Checkpoint(RecordedModel):
    """The source and revision of a model's or an adapter's files."""

    source: str
    is_folder: bool
    revision: str
    asked_revision: str | None


class _Model(RecordedModel):
    source: str  # A hub id, an absolute directory, `PROVIDER/NAME`, or a server's model name.
    engine: str
    temperature: float
    max_tokens: int
    parser: Parser
    corrections: tuple[str, ...] = ()
    # The corrections that may apply to this model, until its files are inspected. `runs/migrations/` sets them.
    unchecked_corrections: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    thinks: bool = False  # Whether responses begin with a thinking block.
    scoring: Scoring = "generate"
    engine_options: dict[str, JsonValue] = {}
    series: str | None = None
    step: int | None = None

    @property
    def has_unchecked_prompts(self) -> bool:
        """Whether a correction of the prompt, as opposed to the computation, may still apply."""
        return any(name not in COMPUTATION_CORRECTIONS for name in self.unchecked_corrections)

    @property
    def uses_likelihood(self) -> bool:
        return self.scoring == "likelihood"

    @abstractmethod
    def get_identity(self) -> dict[str, Any]:
        """Return every setting that can change the model's responses."""

    def get_weights_identity(self) -> dict[str, Any]:
        """Return the `source` and `revision` of the identity, which determine the weights."""
        identity = self.get_identity()
        return {key: identity[key] for key in ("source", "revision")}

    def _build_identity(self, required: dict[str, Any], optional: dict[str, Any]) -> dict[str, Any]:
        """Add the keys that all models have. An optional key is omitted unless set, which preserves older ids.

        The keys are hashed into `request_id`, so they are literals that stay the same when a field is renamed.
        """
        required = {"engine": self.engine, "temperature": self.temperature, "max_tokens": self.max_tokens, **required}
        optional = {
            "corrections": self.corrections,
            "scoring": None if self.scoring == "generate" else self.scoring,
            "engine_options": self.engine_options,
            **optional,
        }
        return required | {key: value for key, value in optional.items() if value}


class LocalModel(_Model):
    """A model whose weights a local engine loads."""

    is_local: ClassVar[Literal[True]] = True  # A type checker narrows `Model` by this tag.
    can_score: ClassVar[bool] = True

    is_folder: bool
    revision: str  # A commit, or a fingerprint of the directory's files.
    asked_revision: str | None  # The requested branch or tag.
    dtype: Dtype
    format: Format
    template_options: dict[str, JsonValue]
    config: ModelConfig = Field(validation_alias="shape", serialization_alias="shape")
    base: Checkpoint | None = None  # If set, `source` is an adapter on this checkpoint.
    asked_base: str | None = None  # The entry's `base_model`.
    trust_remote_code: bool = False

    @property
    def is_classifier(self) -> bool:
        return self.config.is_classifier

    def get_identity(self) -> dict[str, Any]:
        """Return the identity, which omits a directory's path so that the directory can be moved."""
        required = {
            "source": None if self.is_folder else self.source,
            "revision": self.revision,
            "dtype": self.dtype,
            "format": self.format,
            "template_options": self.template_options,
        }
        optional: dict[str, Any] = {"trust_remote_code": self.trust_remote_code}
        if self.base:
            optional["base"] = self.base.revision if self.base.is_folder else f"{self.base.source}@{self.base.revision}"
        return self._build_identity(required, optional)

    def format_summary(self) -> str:
        parts = [f"{self.engine} engine", self.dtype]
        if self.config.quantisation:
            parts.append(self.config.quantisation)
        if self.base:
            parts.append(f"adapter on {self.base.source}")
        if not self.is_classifier:
            parts.append(f"{self.format} format")
            if self.uses_likelihood:
                parts.append("likelihood scoring")
        return ", ".join(parts)


class ApiModel(_Model):
    """A model served by an API."""

    is_local: ClassVar[Literal[False]] = False
    is_classifier: ClassVar[bool] = False

    server: str | None = None  # The redacted base URL, or None for Cohere's default.
    format: Format = "chat"
    scores_text: bool = False  # Whether the API may return log probabilities for a given text.

    @property
    def can_score(self) -> bool:
        return self.scores_text

    def get_identity(self) -> dict[str, Any]:
        """Return the identity. `constants` are part of every released request id."""
        constants = {"revision": "", "dtype": "unknown", "template_options": {}}
        return self._build_identity({"source": self.source, "format": self.format} | constants, {"server": self.server})

    def format_summary(self) -> str:
        if not self.server:
            return f"{self.engine} engine"
        return f"{self.engine} engine at {redact_path(self.server)}, {self.format} format"


def _get_model_tag(model: Any) -> str:
    return "local" if (model if isinstance(model, dict) else vars(model)).get("revision") else "api"


Model = Annotated[Annotated[LocalModel, Tag("local")] | Annotated[ApiModel, Tag("api")], Discriminator(_get_model_tag)]

PLACEHOLDER = r"\{(premise|hypothesis|sentence|paraphrase)\}"


class Template(RecordedModel):
    """An instruction, and a layout with placeholders such as `{premise}` for the text that follows it."""

    instruction: str = ""
    layout: str

    def get_fixed_text(self) -> str:
        """Return the instruction and layout without their placeholders."""
        return re.sub(r"\{\w+\}", " ", f"{self.instruction} {self.layout}")


class Prompt(Template):
    """A template that asks for one of two label words, or joins a pair with a `connective`.

    An unset field is not serialized, which preserves the definitions and request ids of earlier releases.
    """

    entailment_word: str
    other_word: str
    max_tokens: int | None = Field(None, exclude_if=lambda value: value is None)
    connective: str | None = Field(None, exclude_if=lambda value: value is None)

    def get_max_tokens(self, model: Model) -> int:
        """Return the response's token limit. A `model` with a raised limit, as for thinking, keeps at least that."""
        if self.max_tokens is None:
            return model.max_tokens
        if model.max_tokens > DEFAULT_LABEL_MAX_TOKENS:
            return max(self.max_tokens, model.max_tokens)
        return self.max_tokens


@dataclass(frozen=True, slots=True)
class ModelInput:
    """The input of one request: an instruction, which may be empty, and the user's text."""

    instruction: str
    text: str

    def to_plain_text(self) -> str:
        return f"{self.instruction}\n{self.text}" if self.instruction else self.text

    def to_messages(self, *, system_turn: bool = True) -> list[dict[str, str]]:
        if system_turn and self.instruction:
            return [{"role": "system", "content": self.instruction}, {"role": "user", "content": self.text}]
        return [{"role": "user", "content": self.to_plain_text()}]
