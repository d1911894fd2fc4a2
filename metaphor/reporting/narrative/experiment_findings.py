"""Findings from the experiments: the probes, and the prompts with swapped options."""

from collections.abc import Iterator

from metaphor.analysis.probes import LENGTH, PARTIAL_INPUT_PROBES, SHARED_WORDS, WORD_ORDER
from metaphor.analysis.study import Study
from metaphor.reporting.narrative.phrases import (
    describe_detectable_effect,
    describe_significant_effects,
    describe_tests,
    format_marks_note,
    format_range,
    format_unique_values,
    get_informative_rows,
)

_ACCURACY_DIRECTIONS = ("lowers accuracy by {} points", "raises accuracy by {} points")
# For each probe: the sentence's subject, the phrases for a negative and a positive estimate, and the null result.
_PROBE_PHRASES = {
    SHARED_WORDS: (
        "In an experiment that varies only shared words (not the paper's Levenshtein overlap), listing the "
        "hypothesis's words in the premise",
        ("makes it answer “entailed” {} points less often", "makes it answer “entailed” {} points more often"),
        "has no significant effect on its answers",
    ),
    LENGTH: ("Adding a sentence of unrelated words", _ACCURACY_DIRECTIONS, "has no significant effect on accuracy"),
    WORD_ORDER: ("Shuffling the words", _ACCURACY_DIRECTIONS, "has no significant effect on accuracy"),
} | {
    probe: (
        f"Given the {probe.removesuffix('-only')} alone, it",
        ("scores {} points below chance", "still scores {} points above chance"),
        "does not score significantly above chance",
    )
    for probe in PARTIAL_INPUT_PROBES
}


def describe_probes(study: Study, model: str) -> Iterator[str]:
    model_rows = get_informative_rows(study.probes, model)
    for probe, (subject, directions, null_result) in _PROBE_PHRASES.items():
        if datasets := format_unique_values(model_rows.filter(probe=probe, ruled_out=True)["dataset"]):
            yield (
                f"In {datasets}, the same {probe.removesuffix('-only')} occurs with both labels, so no model can score "
                "much above chance on it alone."
            )
        if (tests := model_rows.filter(probe=probe, ruled_out=False)).height:
            result = describe_significant_effects(tests, directions) or null_result
            yield f"{subject} {result}.{describe_detectable_effect(tests)}{format_marks_note(tests)}"


def describe_option_order(study: Study, model: str) -> Iterator[str]:
    if (cells := get_informative_rows(study.order_effects, model)).height:
        qualifier = ", depending on the prompt, dataset and variant" if cells.height > 1 else ""
        bias = describe_tests(
            cells.rename({"difference": "estimate"}),
            "With the options swapped, it answers “entailed”",
            ("less often", "more often"),
            "The order does not significantly favor either label",
        )
        yield f"{format_range(cells['changed'])}% of its labels change when the options are swapped{qualifier}. {bias}"
