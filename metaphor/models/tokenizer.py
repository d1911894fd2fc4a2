"""Encode requests as token ids and decode responses, for every local engine."""

import copy
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from metaphor.config.sweep import Format
from metaphor.errors import ErrorCode, Failure
from metaphor.models import thinking
from metaphor.models.config import is_classifier_config, read_config
from metaphor.models.definitions import ModelInput
from metaphor.models.file_patterns import compute_metadata_hash
from metaphor.models.spelling import get_spellings, is_label_prefix, remove_shared_items

TokenIds = tuple[int, ...]

# The tokenization of a continuation depends on at most this many final characters of the prompt.
_PROMPT_SUFFIX_LENGTH = 32

_hf_tokenizer_cache: dict[tuple[str, bool], Any] = {}


def load_hf_tokenizer(model_directory: Path, trust_remote_code: bool = False) -> Any:
    """Load a Transformers tokenizer. The last one is cached by file content, which a model's checkpoints share."""
    if (key := (compute_metadata_hash(model_directory), trust_remote_code)) not in _hf_tokenizer_cache:
        _hf_tokenizer_cache.clear()
        _hf_tokenizer_cache[key] = AutoTokenizer.from_pretrained(
            model_directory, trust_remote_code=trust_remote_code, mistral_format=False
        )
    return copy.copy(_hf_tokenizer_cache[key])  # The caller may replace the chat template of its copy.


@dataclass(frozen=True)
class TokenizedRequest:
    text: str
    token_ids: list[int]
    error: Failure | None = None


@dataclass(frozen=True)
class TokenizedScoringRequest(TokenizedRequest):
    """A tokenized prompt, with the distinct token sequences of each of its continuations."""

    continuations: tuple[tuple[TokenIds, ...], ...] = ()

    def get_sequences(self) -> list[TokenIds]:
        return [sequence for sequences in self.continuations for sequence in sequences]


class Tokenizer:
    """A model's tokenizer and prompt format. A `format` of None selects `chat` if there is a chat template."""

    def __init__(
        self,
        model_directory: Path,
        format: Format | None,
        template_options: Mapping[str, Any],
        trust_remote_code: bool = False,
    ) -> None:
        self._hf_tokenizer = load_hf_tokenizer(model_directory, trust_remote_code)
        self._model_directory = model_directory
        self._trust_remote_code = trust_remote_code
        self._template_options = dict(template_options)
        self.has_chat_template = bool(self._hf_tokenizer.chat_template)
        self.corrections: tuple[str, ...] = ()
        if not self.has_chat_template and format != "raw" and (template := _read_processor_template(model_directory)):
            self._hf_tokenizer.chat_template = template
            self.has_chat_template, self.corrections = True, ("chat-template",)
        self.format: Format = format or ("chat" if self.has_chat_template else "raw")
        self.eos_token_id: int | None = self._hf_tokenizer.eos_token_id
        # An encoder expects the special tokens that its tokenizer appends. For a decoder, they would end the document.
        appended_count = self._count_appended_tokens()
        self._trim_count = appended_count if appended_count and not self.has_encoder else 0
        if self._trim_count and self.format == "raw":
            self.corrections += ("end-token",)
        added_tokens = self._hf_tokenizer.added_tokens_decoder
        self._special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        self._skipped_ids = {
            token_id
            for token_id in self._special_ids
            if not re.search(thinking.TAG_TOKENS, added_tokens[token_id].content)
        }
        # By default, any substring of the input that equals an added token is encoded as that token.
        self._added_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.content.strip()}
        self._added_token_pattern = re.compile("|".join(map(re.escape, self._added_ids)) or "(?!)")
        self.supports_system_turn = self.format == "chat" and self.has_chat_template and self._probe_system_turn()
        self._encode_after_suffix_cached = lru_cache(maxsize=256)(self._encode_after_suffix)

    @cached_property
    def has_encoder(self) -> bool:
        config = read_config(self._model_directory, self._trust_remote_code)
        return bool(config.is_encoder_decoder or is_classifier_config(config))

    def render_prompts(self, requests: Sequence[ModelInput], options: Mapping[str, Any] | None = None) -> list[str]:
        """Return the prompt text of each request. `options` replace the tokenizer's template options."""
        if self.format == "raw":
            return [request.to_plain_text() for request in requests]
        conversations = [request.to_messages(system_turn=self.supports_system_turn) for request in requests]
        return list(self._apply_chat_template(conversations, options, tokenize=False))

    def encode(self, requests: Sequence[ModelInput], *, raw: bool = False) -> list[TokenizedRequest]:
        """Tokenize `requests`. With `raw`, apply no chat template even if the model's format is `chat`."""
        raw = raw or self.format == "raw"
        texts = [request.to_plain_text() for request in requests] if raw else self.render_prompts(requests)
        # A chat template inserts the BOS token itself.
        batch = self._hf_tokenizer(texts, add_special_tokens=raw, return_attention_mask=False, verbose=False)
        trim_count = self._trim_count if raw else 0
        return [
            self._encode_escaped(request, text, raw)
            if self._added_token_pattern.search(request.text) or self._added_token_pattern.search(request.instruction)
            else TokenizedRequest(text, token_ids[: len(token_ids) - trim_count])
            for request, text, token_ids in zip(requests, texts, batch["input_ids"], strict=True)
        ]

    def encode_continuations(
        self, prompt: TokenizedRequest, continuations: tuple[str, ...], *, as_words: bool
    ) -> TokenizedScoringRequest:
        """Tokenize `continuations` after `prompt`. With `as_words`, tokenize every spelling of each."""
        suffix = prompt.text[-_PROMPT_SUFFIX_LENGTH:]
        removed_count, appended_ids, groups = self._encode_after_suffix_cached(suffix, continuations, as_words)
        token_ids = [*prompt.token_ids[: len(prompt.token_ids) - removed_count], *appended_ids]
        errors = (
            Failure(ErrorCode.TOKENIZATION, f'the tokenizer has no distinct token sequence for "{text}"')
            for text, sequences in zip(continuations, groups, strict=True)
            if not sequences
        )
        return TokenizedScoringRequest(prompt.text, token_ids, prompt.error or next(errors, None), groups)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode `token_ids`, skipping every special token that is not part of a thinking tag."""
        kept_ids = [token_id for token_id in token_ids if token_id not in self._skipped_ids]
        return str(self._hf_tokenizer.decode(kept_ids, clean_up_tokenization_spaces=False))

    def get_first_token_ids(self, word: str) -> set[int]:
        """Return the first token of each spelling of `word`, if it satisfies `is_label_prefix`."""
        token_ids = set()
        for spelling in get_spellings(word):
            candidate_ids = [self._hf_tokenizer.convert_tokens_to_ids(spelling)]
            for text in (spelling, f" {spelling}"):
                candidate_ids += self._hf_tokenizer.encode(text, add_special_tokens=False)[:1]
            for token_id in candidate_ids:
                if token_id is not None and is_label_prefix(self.decode([token_id]).strip(), spelling):
                    token_ids.add(token_id)
        return token_ids

    def count_tokens(self, text: str) -> int:
        return len(self._hf_tokenizer.encode(text, add_special_tokens=False))

    def get_min_token_count(self, word: str) -> int | None:
        """Return the token count of the shortest spelling of `word`, or None if every spelling is lossy."""
        counts = (self.count_tokens(spelling) for spelling in get_spellings(word) if not self.is_lossy(spelling))
        return min(counts, default=None)

    def is_lossy(self, text: str) -> bool:
        """Return whether `text` encodes to any unknown token, or is a word that encodes to no tokens."""
        token_ids = self._hf_tokenizer.encode(text, add_special_tokens=False)
        return self._hf_tokenizer.unk_token_id in token_ids or (text.isalnum() and not token_ids)

    def compute_lost_fractions(self, texts: Sequence[str]) -> list[float]:
        """Return the fraction of each text's characters that an encode-decode round trip loses."""
        batch = self._hf_tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
        fractions = []
        for text, token_ids in zip(texts, batch["input_ids"], strict=True):
            known_ids = [token_id for token_id in token_ids if token_id != self._hf_tokenizer.unk_token_id]
            character_count = _count_visible_characters(text)
            decoded_count = _count_visible_characters(self._hf_tokenizer.decode(known_ids))
            lost_count = max(character_count - decoded_count, len(token_ids) - len(known_ids))
            fractions.append(min(1.0, lost_count / max(character_count, 1)))
        return fractions

    def get_template_identifiers(self) -> set[str]:
        """Return the identifiers in the chat template's Jinja code, which include the options that it reads."""
        if not self.has_chat_template:
            return set()
        code_blocks = re.findall(r"\{[{%].*?[}%]\}", self._hf_tokenizer.get_chat_template(), re.DOTALL)
        return set(re.findall(r"[A-Za-z_]\w+", " ".join(code_blocks)))

    def _encode_after_suffix(
        self, suffix: str, continuations: tuple[str, ...], as_words: bool
    ) -> tuple[int, TokenIds, tuple[tuple[TokenIds, ...], ...]]:
        """Return the number of prompt tokens to remove, the tokens that replace them, and the continuations' sequences.

        As in lm-evaluation-harness, trailing whitespace moves from the prompt to the continuation, and a decoder's
        continuation is the tokens that it adds to those of the prompt. With `as_words`, newlines stay in the prompt,
        and a spelling that would merge with the prompt's last token is tokenized alone.
        """
        context = suffix.rstrip(" " if as_words else None)

        def encode_continuation(text: str) -> TokenIds:
            split_special_tokens = bool(self._added_token_pattern.search(text))
            if not self.has_encoder:
                context_ids = self._encode_text(context, split_special_tokens)
                joint_ids = self._encode_text(context + text, split_special_tokens)
                is_merged = joint_ids[: len(context_ids)] != context_ids
                if len(joint_ids) > len(context_ids) and not (as_words and is_merged):
                    return joint_ids[len(context_ids) :]
            return self._encode_text(text, split_special_tokens)

        def encode_spellings(word: str) -> set[TokenIds]:
            spellings = (spelling for spelling in get_spellings(word) if not self.is_lossy(spelling))
            return {encode_continuation(space + spelling) for spelling in spellings for space in ("", " ")}

        if as_words:
            sequence_sets = remove_shared_items([encode_spellings(word) for word in continuations])
        else:
            sequence_sets = [{encode_continuation(suffix[len(context) :] + text)} for text in continuations]
        groups = tuple(tuple(sorted(sequences - {()})) for sequences in sequence_sets)
        if self.has_encoder or context == suffix:
            return 0, (), groups
        suffix_ids, context_ids = self._encode_text(suffix), self._encode_text(context)
        common_length = sum(takewhile(bool, map(eq, suffix_ids, context_ids)))
        return len(suffix_ids) - common_length, context_ids[common_length:], groups

    def _encode_text(self, text: str, split_special_tokens: bool = False) -> TokenIds:
        token_ids = self._hf_tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return tuple(token_ids)

    def _encode_escaped(self, request: ModelInput, text: str, raw: bool) -> TokenizedRequest:
        """Encode a `request` that contains a control token's string, so that the string stays plain text."""
        message = "the pair contains a control token that the tokenizer cannot encode as plain text"
        failed_request = TokenizedRequest(text, [], Failure(ErrorCode.TOKENIZATION, message))
        if not raw:
            messages = request.to_messages(system_turn=self.supports_system_turn)
            try:
                return TokenizedRequest(text, self._apply_chat_template(messages, sanitize_control_tokens=True))
            except ValueError:
                return failed_request
        added_ids = {self._added_ids[content] for content in self._added_token_pattern.findall(text)}
        if added_ids.intersection(self._special_ids, self._encode_text(text, split_special_tokens=True)):
            return failed_request
        token_ids = self._hf_tokenizer.encode(text, split_special_tokens=True)
        return TokenizedRequest(text, token_ids[: len(token_ids) - self._trim_count])

    def _apply_chat_template(
        self, messages: object, options: Mapping[str, Any] | None = None, **arguments: bool
    ) -> Any:
        options = self._template_options if options is None else options
        template = self._hf_tokenizer.get_chat_template()
        if options.get("date_string"):
            template = _freeze_date(template, options["date_string"])
        return self._hf_tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=False, **arguments, **options
        )

    def _count_appended_tokens(self) -> int:
        mask = self._hf_tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return int(mask[::-1].index(0)) if 0 in mask else 0

    def _probe_system_turn(self) -> bool:
        """Return whether the template renders a system turn. Some raise an error, and some drop it silently."""
        messages = [{"role": "system", "content": "An instruction."}, {"role": "user", "content": "A pair."}]
        try:
            return "An instruction." in self._apply_chat_template(messages, tokenize=False)
        except TemplateError:
            return False


def _read_processor_template(model_directory: Path) -> Any:
    """Return the chat template from the files that Transformers reads for a processor but not for a tokenizer."""
    paths = (model_directory / name for name in ("chat_template.json", "processor_config.json"))
    templates = (json.loads(path.read_bytes()).get("chat_template") for path in paths if path.is_file())
    return next(filter(None, templates), None)


def _count_visible_characters(text: str) -> int:
    return len("".join(unicodedata.normalize("NFKC", text).split()))


def _freeze_date(template: str, date_string: str) -> str:
    """Replace each `strftime_now` call in `template` with the formatted `date_string`."""
    date = datetime.strptime(date_string, "%d %b %Y")
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(date.strftime(call[2])), template)
