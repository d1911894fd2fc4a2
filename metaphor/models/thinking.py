"""Patterns for the tags that reasoning models put around their thinking. All are valid in both `re` and Polars."""


def _build_tag_patterns(name: str) -> tuple[str, str]:
    """Return patterns for the opening and closing tags of `name`, such as `<seed:think>` or `<|end_of_thought|>`."""
    name = rf"(?:[a-z]+:)?(?:(?:inner|internal|hidden|my|chain.of)[_ -])?(?:{name})(?:[_ -](?:process|block|steps?))?"
    opening = rf"[<◁]\|?(?:(?:begin|start)[_▁ ](?:of[_▁ ])?)?{name}(?:_start|_begin| [a-z]+=[^<>]*)?\|?[>▷]"
    closing = rf"[<◁\[]\|?(?:/\|?{name}|end[_▁ ](?:of[_▁ ])?{name}|{name}_end)\|?[>▷\]]"
    return opening, closing


_TAG_NAMES = ("think(?:ing)?|thoughts?", "reason(?:ing)?", "reflect(?:ion)?", "analysis", "scratch_?pad", "monologue")
_TAG_PAIRS = (
    *map(_build_tag_patterns, _TAG_NAMES),
    # Other names in square brackets, such as "[Analysis]", are more often headings than opening tags.
    (r"\[(?:think(?:ing)?|thoughts?)\]", r"\[/(?:think(?:ing)?|thoughts?)\]"),
    (r"<\|channel\|>analysis(?:<\|message\|>)?", r"<\|channel\|>final[^<]*<\|message\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),
)

OPENING_TAG = f"(?i:{'|'.join(opening for opening, _ in _TAG_PAIRS)})"
CLOSING_TAG = f"(?i:{'|'.join(closing for _, closing in _TAG_PAIRS)})"

# A block runs from an opening tag to the matching closing tag, or to the end of a truncated response.
BLOCK = f"(?is:{'|'.join(f'{opening}.*?(?:{closing}|$)' for opening, closing in _TAG_PAIRS)})"

# Matches a prompt whose chat template opens a block, so that the response begins inside it.
TRAILING_OPENING_TAG = OPENING_TAG + r"\s*$"

# The special tokens that form tags. Decoding keeps them, so that the parser can find the block.
TAG_TOKENS = rf"(?i){'|'.join(_TAG_NAMES)}|channel|<\|(?:message|inner_prefix|inner_suffix)\|>"
