import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from metaphor.engines.protocol import PAIR_SEPARATOR, ScoringRequest
from metaphor.errors import UserError
from tests.fakes import make_real_opener, run_sweep
from tests.tiny_models import copy_tokenizer, open_test_engine, read_generations


def save_classifier(model_directory, smollm_path, labels, model_type="bert"):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=49152,
        max_position_embeddings=64,
        initializer_range=1.0,
        id2label=dict(enumerate(labels)),
        **shape,
    )
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(model_directory)
    copy_tokenizer(smollm_path, model_directory)
    return model


def test_classifier_is_detected_and_matches_transformers_with_one_request_per_pair(smollm_path, tmp_path):
    model_directory, run_directory = tmp_path / "model", tmp_path / "run"
    model = save_classifier(model_directory, smollm_path, ["neutral", "ENTAILMENT", "not_entailment"])
    _, predictions = run_sweep(
        make_real_opener(None), models=model_directory, seeds=[1, 2], engine="vllm", dtype="float32", out=run_directory
    )
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    assert predictions.height == read_generations(run_directory).height == 120
    pairs = predictions["premise", "hypothesis"].rows()
    probabilities = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits.softmax(-1) for pair in pairs])
    expected = ["entailment" if class_index == 1 else "not_entailment" for class_index in probabilities.argmax(-1)]
    assert len(set(expected)) == 2
    assert predictions["prediction"].to_list() == expected
    assert set(predictions["answer"]) <= {"entailment", "other, neutral", "other, not_entailment"}
    assert predictions["p_entailment"].to_list() == pytest.approx(probabilities[:, 1].tolist(), abs=1e-3)


@pytest.mark.parametrize(("model_type", "context_length"), [("bert", 64), ("roberta", 62), ("mpnet", 62)])
def test_pair_over_context_length_fails_only_its_request(smollm_path, tmp_path, model_type, context_length):
    save_classifier(tmp_path, smollm_path, ["entailment", "contradiction"], model_type)
    texts = (f"a{' a' * (length - 2)}{PAIR_SEPARATOR}b" for length in (context_length + 1, context_length, 2))
    responses = open_test_engine(tmp_path).process_requests([ScoringRequest("", text) for text in texts])
    assert [(response.prompt_tokens, response.error is None) for response in responses] == [
        (context_length + 1, False),
        (context_length, True),
        (2, True),
    ]


def test_unnamed_classes_and_generative_models_are_rejected(smollm_path, tiny_model_path, tmp_path):
    save_classifier(tmp_path, smollm_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(UserError, match=r'none of its classes .LABEL_0, LABEL_1. is named "entailment"'):
        open_test_engine(tmp_path)
    with pytest.raises(UserError, match="is not a classifier"):
        open_test_engine(tiny_model_path, engine="classifier")


def test_empty_hypothesis_keeps_separator_tokens(smollm_path, tmp_path):
    from tokenizers.processors import TemplateProcessing

    model = save_classifier(tmp_path, smollm_path, ["neutral", "entailment"])
    tokenizer = AutoTokenizer.from_pretrained(smollm_path)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A", "$A <|im_end|> $B", [("<|im_end|>", 2)])
    tokenizer.save_pretrained(tmp_path)
    settings = {"datasets": "sample", "variants": "premise-only", "limit": 1, "dtype": "float32"}
    _, predictions = run_sweep(make_real_opener(None), models=tmp_path, out=tmp_path / "run", **settings)
    row = predictions.filter(variant="premise-only").row(0, named=True)
    token_ids = [*tokenizer.encode(row["premise"]), 2]
    assert row["p_entailment"] == pytest.approx(
        model(torch.tensor([token_ids])).logits.softmax(-1)[0, 1].item(), abs=1e-4
    )
