"""Check the default label parser against expected labels."""

import polars as pl

from metaphor.tasks.parsing.labels import parse_labels


def find_misparsed(responses_by_label, prompt, is_truncated=False):
    """Return the parsed label of each response that does not parse as its key in `responses_by_label`."""
    expected = {response: label for label, responses in responses_by_label.items() for response in responses}
    rows = pl.DataFrame({"answer": list(expected), "in_thought": False, "cut_off": is_truncated})
    parsed = zip(expected, parse_labels(rows, prompt, "default"), strict=True)
    return {response: label for response, label in parsed if label != expected[response]}
