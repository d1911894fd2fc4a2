"""Extract the paraphrase from a response by removing any preface, quotes and notes around it.

Text that matches these patterns is kept if the original sentence also contains it.
"""

import re

EMPTY_ERROR = "the response is empty"
REFUSAL_ERROR = "the response is a refusal or a comment on the task"

_TASK_TERMS = r"par[aá](?:ph|f)ras|metaphor|met[aá]fora|figurative|\bliteral\b"
_TASK = rf"{_TASK_TERMS}|rewrit|reword|rephras"
_PREFACE = re.compile(
    rf"[^:\n]{{0,300}}?(?:{_TASK})[^:\n]{{0,300}}?(?::| (?:as|is|be|to)(?= [\"“][^\"”]*[\"”]\.?\s*$))"
    r"|(?:(?:sure|certainly|of course|okay)\W+)?"
    r"(?:here(?:['’]s| is| are| you go| it is)[^:\n]{0,80}|(?:\w+ )?sentence|answer|output):",
    re.IGNORECASE,
)
_ACKNOWLEDGMENT = re.compile(r"(?:sure|certainly|of course|okay|ok|absolutely|claro|no problem)\b", re.IGNORECASE)
_NOTE = rf"^\W*(?:note|nota|n\.b\.?|explanation|explicación|original(?: sentence)?)\W*:|{_TASK_TERMS}|^\(.*\)\.?$"
_NOTE += r"|hope (?:this|that) helps|let me know"
_LIST_MARKER = r"(?:\d+[.)]|[-•*>])\s+"
_QUOTES = {'"': '"', "“": "”", "'": "'", "‘": "’", "«": "»", "„": "“", "「": "」", "`": "`", "*": "*"}
_UNABLE = (
    r"\bI(?: can(?:not|['’]t| not)| won['’]t| will not| must decline|(?: am|['’]m) (?:unable|not able))\b"
    r"|\bno puedo\b|\bje ne peux pas\b|\bich kann\b.*\bnicht\b"
)
_REFUSAL = (
    rf"(?:{_UNABLE}).*\b(?:help(?! \w+ing\b| but\b)|assist|provide|comply|fulfil|generate|create|do (?:that|this)"
    r"|answer|ayudar|aider|helfen)"
    rf"|\b(?:sorry|apologi[sz]e|lo siento)\b.*(?:\b(?:but|pero)\b.*\b(?:I|no)\b|{_UNABLE}|\bI don['’]t\b)"
)
# A response with one of these phrases is not a paraphrase, unless the original sentence has the phrase too.
_NON_PARAPHRASES = (
    rf"(?:{_UNABLE}).*(?:\b(?:this|that|your) request\b|\b(?:help|assist)(?: you)? with (?:that|this)\W*$)",
    r"\bas an ai\b|\blanguage model\b",
    r"\b(?:provide|give me|share)\b.*\b(?:sentence|more context)\b",
    _TASK_TERMS,
    r":\W*$",
)


def extract_paraphrase(response: str, sentence: str, layout: str) -> tuple[str | None, str | None]:
    """Return `(paraphrase, None)`, or `(None, error)` if `response` contains no paraphrase of `sentence`.

    `layout` is the prompt's layout, whose cues (such as "Paraphrase:") a model may repeat.
    """
    lines = [line.strip() for line in re.sub(r"(?m)^```\w*$", "", response).strip().splitlines()]
    layout_prefix, _, layout_suffix = layout.partition("{sentence}")
    input_cue, output_cue = layout_prefix.rpartition("\n")[2].strip(' "“«'), layout_suffix.strip().rpartition("\n")[2]
    while lines:
        first_line = lines[0].replace("*", "")
        is_echo = input_cue.endswith((":", "：")) and first_line.startswith(input_cue)
        is_introduction = (
            any(lines[1:])
            and "\n" not in sentence
            and (first_line.endswith((":", "：")) or _ACKNOWLEDGMENT.match(first_line))
        )
        is_preface = is_introduction and not (_ACKNOWLEDGMENT.match(first_line) and _ACKNOWLEDGMENT.match(sentence))
        lines[0] = "" if is_echo or is_preface else _strip_preface(lines[0], sentence, output_cue)
        if lines[0]:
            break
        del lines[0]
    text = _strip_quotes(_strip_note(_extract_first_passage(lines, sentence), sentence), sentence)
    if not re.search(r"\w", text):
        return None, EMPTY_ERROR
    # "I cannot help" can be a valid paraphrase if `sentence` also expresses inability.
    is_refusal = re.search(_REFUSAL, text, re.IGNORECASE) and not re.search(
        rf"{_UNABLE}|\bI\b.*(?:sorry|apolog)|siento", sentence, re.IGNORECASE
    )
    if is_refusal or any(_is_added(phrase, text, sentence) for phrase in _NON_PARAPHRASES):
        return None, REFUSAL_ERROR
    return text, None


def _is_added(pattern: str, text: str, sentence: str) -> bool:
    """Return whether `pattern` occurs in `text` but not in the original `sentence`."""
    return bool(re.search(pattern, text, re.IGNORECASE)) and not re.search(pattern, sentence, re.IGNORECASE)


def _strip_preface(line: str, sentence: str, output_cue: str) -> str:
    """Remove a preface such as "Here is the paraphrase:" from `line`."""
    line = re.sub(r"^#+ |(?<=:)\*\*|\*\*(?=:)|^\*\*(?=[^*]*(?::\*\*|\*\*:))", "", line)
    if output_cue.endswith((":", "：")) and not sentence.startswith(output_cue):
        line = line.removeprefix(output_cue).lstrip()
    while (preface := _PREFACE.match(f"{line} ")) and not _PREFACE.match(sentence):
        if (
            preface[0].endswith(":")
            and line.count(":") <= sentence.count(":")
            and not _is_added(_TASK_TERMS, preface[0], sentence)
        ):
            break  # This colon belongs to the sentence itself.
        line = line[preface.end() :].lstrip()
    return line


def _extract_first_passage(lines: list[str], sentence: str) -> str:
    """Join `lines` up to an empty line, a note, or the second item of a list."""
    if not lines:
        return ""
    is_list = re.match(_LIST_MARKER, lines[0]) and not re.match(_LIST_MARKER, sentence)
    passage_lines = [re.sub(f"^{_LIST_MARKER}", "", lines[0]) if is_list else lines[0]]
    for line in [] if is_list else lines[1:]:
        if (not line and not re.search(r"\n\s*\n", sentence)) or _is_added(_NOTE, line, sentence):
            break
        passage_lines.append(line)
    return ("\n" if "\n" in sentence else " ").join(passage_lines)


def _strip_note(text: str, sentence: str) -> str:
    """Remove a note that follows the paraphrase on the same line of `text`."""
    for boundary in re.finditer(r"""[.!?…。"”»]["”'’»*]*\s+(?=[\w(\[*-])|\s+(?=[(\[])""", text):
        remainder = text[boundary.end() :]
        is_bracketed = re.fullmatch(r"[(\[][^()\[\]]*[)\]]\.?", remainder)
        is_parenthetical = is_bracketed and boundary[0].strip() and not re.search(r"[(\[]", sentence)
        next_sentence = re.split(r"(?<=[.!?])\s", remainder)[0].strip("()")
        if is_parenthetical or ((is_bracketed or boundary[0].strip()) and _is_added(_NOTE, next_sentence, sentence)):
            return text[: boundary.end()].rstrip()
    return text


def _strip_quotes(text: str, sentence: str) -> str:
    """Remove quotes or emphasis around `text`, unless the original `sentence` is also quoted."""
    if sentence.strip()[:1] in _QUOTES and sentence.strip()[-1:] in _QUOTES.values():
        return text
    while (closing_quote := _QUOTES.get(text[:1])) and (
        match := re.fullmatch(rf"(?s).(.*){re.escape(closing_quote)}(\.?)", text)
    ):
        inner, period = match[1].strip(), match[2]
        # In `"Go," he said, "now."` the first quote is closed before the end, so the outer two are not a pair.
        if re.match(rf"[^{text[0]}]*[,.!?]{re.escape(closing_quote)}\s", inner):
            break
        text = inner if inner.endswith((".", "!", "?")) else inner + period
    return text
