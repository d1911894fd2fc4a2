import math
from itertools import product

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from metaphor.engines.local.scoring import compute_exclusive_logprobs
from metaphor.engines.local.transformers import teacher_forcing, tree_backend
from metaphor.engines.protocol import GenerationRequest, ScoringRequest
from metaphor.models.definitions import ModelInput
from metaphor.models.tokenizer import Tokenizer
from tests.tiny_models import open_test_engine, save_tiny_model

TEXTS = [
    ("He is a rock. That is to say,", " He can be relied on."),
    ("He is a rock. That is to say,", " He cannot."),
    ("That is to say,", " He can be relied on."),
    ("It ends in a space: ", "unbelievably"),
    ("It ends in a line break.\n", "So it does"),
    ("Un año", " más"),
]


class ReferenceScorer:
    """Score one sequence at a time with plain Transformers."""

    def __init__(self, model_directory):
        self.is_seq2seq = AutoConfig.from_pretrained(model_directory).is_encoder_decoder
        auto_class = AutoModelForSeq2SeqLM if self.is_seq2seq else AutoModelForCausalLM
        self.model = auto_class.from_pretrained(model_directory)
        self.tokenizer = AutoTokenizer.from_pretrained(model_directory)

    @torch.inference_mode()
    def score_tokens(self, prompt_ids, token_ids):
        if self.is_seq2seq:
            logits = self.model(torch.tensor([prompt_ids]), labels=torch.tensor([token_ids])).logits[0]
        else:
            logits = self.model(torch.tensor([prompt_ids + token_ids])).logits[0, len(prompt_ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(token_ids)), token_ids].sum().item()

    def score_text(self, context, continuation):
        full_text, prefix, encode = context + continuation, context.rstrip(), self.tokenizer.encode
        if self.is_seq2seq:
            return self.score_tokens(encode(context), encode(full_text[len(prefix) :]))
        return self.score_tokens(encode(prefix), encode(full_text)[len(encode(prefix)) :])

    def score_word(self, prompt_ids, word):
        spellings = {word, word.lower(), word.capitalize(), word.upper()}
        sequences = [self.tokenizer.encode(space + spelling) for spelling in spellings for space in ("", " ")]
        return math.log(sum(math.exp(self.score_tokens(prompt_ids, sequence)) for sequence in sequences))


@pytest.mark.parametrize("model_type", ["gemma3_text", "mamba", "openai-gpt", "t5"])
def test_scores_match_plain_transformers(model_type, smollm_path, tmp_path, monkeypatch):
    for module in (teacher_forcing, tree_backend):
        monkeypatch.setattr(module, "MAX_LOGIT_ROWS", 12)  # This forces several passes.
    engine, reference = open_test_engine(save_tiny_model(model_type, tmp_path, smollm_path)), ReferenceScorer(tmp_path)
    text_requests = [ScoringRequest("", text, continuations=(continuation,), raw=True) for text, continuation in TEXTS]
    label_request = ScoringRequest("Say.", "A -> B:", continuations=("entailment", "no"), as_words=True)
    requests = [GenerationRequest("", "Write."), *text_requests, label_request]
    generation_response, *text_responses, label_response = engine.process_requests(requests)
    assert generation_response.logprobs is None
    assert [response.input for response in text_responses] == [text for text, _ in TEXTS]
    expected = [reference.score_text(*pair) for pair in TEXTS]
    assert [response.logprobs[0] for response in text_responses] == pytest.approx(expected, abs=1e-3)
    messages = label_request.to_messages()
    prompt_ids = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = [reference.score_word(prompt_ids, word) for word in label_request.continuations]
    assert label_response.logprobs == pytest.approx(expected, abs=1e-3)
    assert label_response.answer == "no"


def test_prefix_label_excludes_probability_of_longer_label(tiny_model_path):
    requests = [ScoringRequest("", "It", 0, ("is", label), as_words=True, raw=True) for label in ("is not", "was")]
    nested, disjoint = open_test_engine(tiny_model_path).process_requests(requests)
    assert sum(map(math.exp, nested.logprobs)) == pytest.approx(math.exp(disjoint.logprobs[0]), rel=1e-9, abs=0)


@given(st.dictionaries(st.lists(st.integers(0, 1), min_size=1, max_size=3).map(tuple), st.booleans(), min_size=2))
def test_output_counts_for_its_longest_matching_prefix(group_ids):
    def compute_probability(sequence):
        return math.prod(0.8 if token_id else 0.2 for token_id in sequence)

    expected = dict.fromkeys(group_ids.values(), 0.0)
    for output in product((0, 1), repeat=3):
        if prefixes := [output[:length] for length in (3, 2, 1) if output[:length] in group_ids]:
            expected[group_ids[prefixes[0]]] += compute_probability(output)
    groups = [[sequence for sequence in group_ids if group_ids[sequence] == group_id] for group_id in expected]
    logprobs = {sequence: math.log(compute_probability(sequence)) for sequence in group_ids}
    probabilities = list(map(math.exp, compute_exclusive_logprobs(groups, logprobs)))
    assert probabilities == pytest.approx(list(expected.values()), abs=1e-6)


def test_token_merged_across_boundary_never_absorbs_a_label_or_whole_continuation(tmp_path):
    vocabulary = {token: token_id for token_id, token in enumerate(["<unk>", *"A: no", ":n"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(":", "n")], unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>").save_pretrained(tmp_path)
    LlamaConfig().save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, "raw", {})

    def split_text(text, continuation, as_words=False):
        prompt = tokenizer.encode_continuations(
            *tokenizer.encode([ModelInput("", text)]), (continuation,), as_words=as_words
        )
        sequences = prompt.token_ids, *prompt.get_sequences()
        return ["".join(list(vocabulary)[token_id] for token_id in sequence) for sequence in sequences], prompt.error

    assert split_text("A:", "no") == (["A:", "o"], None)  # This is lm-evaluation-harness's split.
    assert split_text("A:", "n") == (["A:", "n"], None)
    assert (
        split_text("A:", "no", as_words=True) == split_text("A: ", "no", as_words=True) == (["A:", " no", "no"], None)
    )
    tokens, failure = split_text("A:", "yes", as_words=True)
    assert (tokens, failure.code) == (["A:"], "tokenization")


def test_control_token_in_continuation_is_encoded_as_text(tiny_model_path):
    tokenizer = Tokenizer(tiny_model_path, "chat", {})
    prompt = tokenizer.encode_continuations(
        *tokenizer.encode([ModelInput("", "So,")], raw=True), (" <|im_end|>",), as_words=False
    )
    assert tokenizer.decode(prompt.get_sequences()[0]) == " <|im_end|>"


def test_context_length_and_overflow_errors_are_per_request(smollm_path, tmp_path):
    path = save_tiny_model("llama", tmp_path, smollm_path, max_position_embeddings=40) / "model.safetensors"
    requests = [ScoringRequest("", "a" + " a" * 29, continuations=(" a" * count,), raw=True) for count in (10, 11)]
    at_limit, over_limit = open_test_engine(tmp_path).process_requests(requests)
    assert (at_limit.error, over_limit.error) == (None, "scored_tokens=41 exceeds context_length=40")
    save_file({name: tensor * torch.nan for name, tensor in load_file(path).items()}, path)
    [response] = open_test_engine(tmp_path).process_requests(requests[:1])
    assert (response.logprobs, "overflowed" in response.error) == (None, True)


def test_bfloat16_scores_do_not_tie(smollm_path, tmp_path):
    engine = open_test_engine(save_tiny_model("bloom", tmp_path, smollm_path), dtype="bfloat16")
    requests = [ScoringRequest("", f"It is {number}", continuations=(" yes", " no"), raw=True) for number in range(200)]
    assert (
        len({round(response.logprobs[0] - response.logprobs[1], 5) for response in engine.process_requests(requests)})
        >= 197
    )
