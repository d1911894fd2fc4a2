import string
import unicodedata
from functools import partial

import polars as pl
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from metaphor.errors import UserError
from metaphor.tasks.task import LOST_TEXT_FAILURE
from tests.fakes import dry_run_sweep, fail_if_opened, make_fake_opener, run_sweep
from tests.tiny_models import save_tiny_model

PAIRS_CSV = """premise,hypothesis,gold
El año vuela,Pasa pronto,entailment
El café arde,Se ha helado,not_entailment
Es un sol,¿Es amable?,entailment
"""


@pytest.fixture(scope="module")
def english_model(tmp_path_factory):
    """A model entry whose tokenizer, like T5's, can encode é but not ñ, í or ¿."""
    tokenizer_directory = tmp_path_factory.mktemp("letters")
    vocabulary = {token: token_id for token_id, token in enumerate(["<unk>", "</s>", "é", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>").save_pretrained(
        tokenizer_directory
    )
    return {
        "model": str(save_tiny_model("llama", tmp_path_factory.mktemp("english"), tokenizer_directory)),
        "name": "m",
    }


@pytest.fixture
def make_sweep(tmp_path):
    def build_settings(model, instruction="Di vale o no.", word="vale", pairs=PAIRS_CSV, **overrides):
        (tmp_path / "pairs.csv").write_text(pairs)
        prompt = {"name": "es", "instruction": instruction, "entailment_word": word, "other_word": "no"}
        return {
            "models": [model],
            "datasets": tmp_path / "pairs.csv",
            "prompts": [prompt],
            "out": tmp_path / "out",
        } | overrides

    return build_settings


@pytest.fixture
def collect_warnings(make_sweep, caplog):
    def dry_run_and_collect(*arguments, **settings):
        dry_run_sweep(**make_sweep(*arguments, **settings))
        return [message for message in caplog.messages if "no token" in message]

    return dry_run_and_collect


def build_expected_warnings(characters, text_count):
    return [f"m has no token for {characters}, so it cannot fully encode {text_count} of its 7 sentences and prompts."]


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_warning_lists_unknown_characters_and_counts_texts(collect_warnings, english_model, form):
    assert collect_warnings(english_model, pairs=unicodedata.normalize(form, PAIRS_CSV)) == build_expected_warnings(
        "ñ ¿", 2
    )


def test_unprintable_character_is_listed_by_code_point(collect_warnings, english_model):
    assert collect_warnings(english_model, pairs=PAIRS_CSV.replace("café", "caf\uf0b7")) == build_expected_warnings(
        "ñ ¿ U+F0B7", 3
    )


def test_lost_text_is_recorded_and_fails_pair_above_threshold(make_sweep, english_model):
    pairs = PAIRS_CSV + "他是石头,He is firm,entailment\n"
    _, predictions = run_sweep(make_fake_opener(), **make_sweep(english_model, pairs=pairs))
    assert predictions["lost_text"].to_list() == pytest.approx([1 / 10, 0, 1 / 10, 1])
    assert predictions["prediction"].to_list() == ["entailment"] * 3 + [None]
    assert predictions["error", "error_code"].row(3) == (LOST_TEXT_FAILURE.message, "lost_text")
    assert run_sweep(fail_if_opened, **make_sweep(english_model, pairs=pairs))[1].equals(predictions)


def test_lost_text_in_instruction_applies_to_all_rows(make_sweep, english_model):
    assert run_sweep(make_fake_opener(), **make_sweep(english_model, "Di así: vale o no."))[1]["lost_text"].min() > 0


def test_unencodable_sentence_is_not_paraphrased(make_sweep, english_model, tmp_path):
    paraphrases = {"model": english_model["model"], "name": "mine", "side": "premise"}
    run_sweep(
        make_fake_opener(),
        command="paraphrase",
        **make_sweep(english_model, pairs=PAIRS_CSV + "他是石头,a,no\n", paraphrases=paraphrases),
    )
    assert pl.read_parquet(tmp_path / "out/rewrites/mine.parquet")["error"].to_list() == [None] * 3 + [
        LOST_TEXT_FAILURE.message
    ]


def test_unencodable_label_word_is_rejected(collect_warnings, english_model):
    with pytest.raises(UserError, match='m cannot generate "sí", a label word of the prompt es'):
        collect_warnings(english_model, "Di sí o no.", "sí")


def test_label_word_is_accepted_if_one_casing_is_encodable(collect_warnings, english_model):
    assert collect_warnings(english_model, "Di OLÉ o no.", "OLÉ") == build_expected_warnings("É ñ ¿", 3)


@pytest.mark.parametrize("run_command", [dry_run_sweep, partial(run_sweep, fail_if_opened)])
def test_label_words_are_validated_before_paraphrasing(
    make_sweep, english_model, tiny_model_path, run_command, tmp_path
):
    paraphrases = [{"model": str(tiny_model_path), "name": "mine", "side": "premise"}]
    with pytest.raises(UserError, match='m cannot generate "sí"'):
        run_command(**make_sweep(english_model, "Di sí o no.", "sí", paraphrases=paraphrases, variants=["mine"]))
    assert not list(tmp_path.glob("out/**/*.parquet"))


def test_model_without_pending_requests_is_not_checked(make_sweep, collect_warnings, english_model, caplog):
    run_sweep(make_fake_opener(), **make_sweep(english_model))
    assert "m has no token for" in caplog.text
    caplog.clear()
    assert collect_warnings(english_model) == []


def test_byte_level_tokenizer_has_no_lost_text(collect_warnings, tiny_model_path):
    assert collect_warnings(str(tiny_model_path), "Di sí o no.", "sí") == []
