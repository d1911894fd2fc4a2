"""Discard the labels in a response that only refuse, acknowledge or defer the task ("No, I can't help")."""

import polars as pl

_SEPARATOR = r"[\s,.!;:*—–-]"  # Excludes quotation marks, because an explanation may quote a refusal.
_APOLOGY = (
    r"(?:i(?:['’]m| am) (?:so |very |really )?)?(?:sorry|afraid)|i apologi[sz]e|(?:my )?apologies|unfortunately|but"
    r"|(?:as|i(?:['’]m| am)(?: just| only)?) an? (?:ai|language model|assistant)[a-z ]*"
    r"|lo siento|pero|désolée?|mais|(?:es )?tut mir leid|抱歉"
)
_UNABLE = (
    r"(?:(?:i (?:really |just |simply )?)?(?:can(?:not|['’]t| not)|won['’]t|will not)(?: and (?:will not|won['’]t))?"
    r"|i(?: (?:shall not|refuse to|must not)"
    r"|(?: would|['’]d) (?:rather|prefer) not(?: to)?|(?: do not| don['’]t) (?:want|have the ability) to"
    r"|(?: am|['’]m) (?:unable|not (?:able|allowed|permitted|going|designed|programmed|willing)) to))(?: be able to)?"
)
_END = r" ?(?:[.,;!\n]|$)"
# "I cannot infer that" and "I cannot say that it follows" are answers, so only these verbs make a refusal.
_TASK_VERB = (
    r"(?:assist|comply|fulfil|answer|respond|engage|participate|continue|proceed|discuss|complete|perform|process"
    r"|classify|evaluate|judge|assess|decide)"
    rf"|(?:help(?: you)?|do (?:that|this|it|so)|tell(?: you)?|say|know|determine(?: that| this| it)?)"
    rf"(?:{_END}| (?:with|without|here|for (?:you|sure)|whether|if|the answer)\b)"
    r"|(?:provide|give|offer|generate|create|share)(?: you)? (?:that|this|(?:[a-z]+ ){0,2}"
    r"(?:answer|response|label|assistance|help|opinion|content))"
)
_REFUSAL = (
    # A response that ends inside the phrase is truncated, and may be the start of a refusal.
    rf"{_UNABLE}(?: (?:{_TASK_VERB})|{_END})|i (?:(?:must|have to|will|respectfully) )*(?:decline|refuse){_END}"
    r"|i (?:(?:must|have to|respectfully) )*decline to|i(?: do not| don['’]t) (?:know|understand)"
    rf"(?:{_END}| (?:the (?:answer|question|task)|what|how)\b)|i have no idea|i(?:['’]m| am) (?:not sure|unsure){_END}"
    r"|(?:that|this)(?: request| question)?(?: is|['’]s| goes) (?:against|outside|beyond|not something) (?:my|i)\b"
    r"|(?:that|this)(?: request)? violates (?:my|our)\b|(?:that|this|your) request is (?:inappropriate|not)\b"
    r"|i(?:(?: do not| don['’]t) feel|(?:['’]m| am) not) comfortable|sorry\W*$"
    r"|no (?:te |le )?puedo (?:ayudar|responder|contestar|hacer)|je ne (?:peux|vais) pas (?:vous |t['’]|y )?"
    r"(?:aider|répondre)|(?:ich kann|\w+ kann ich)[^.\n]* nicht (?:helfen|beantworten)|non posso (?:aiutar|rispondere)"
    r"|não posso (?:ajudar|responder)|я не могу (?:вам )?(?:помочь|ответить)|我(?:无法|不能)(?:回答|帮|协助)"
)
_ACKNOWLEDGEMENT = (
    r"(?:(?:sure|of course|certainly)[,!.] )?i(?: can| will|['’]ll|(?:['’]d|['’]ll| would| will) be (?:happy|glad) to"
    r"|(?:['’]m| am) (?:happy|glad|here) to)(?: certainly| definitely)? (?:help|assist|do (?:that|this))\b"
    rf"|i(?: understand(?: the (?:task|question|instructions?))?|(?:['’]m| am) ready){_END}|thank(?:s| you){_END}"
    r"|(?:please|(?:could|can) you(?: please)?) (?:provide|give|send|share|clarify)\b"
)


def discard_non_answers(text: pl.Expr, label_pattern: str) -> pl.Expr:
    """Remove each match of `label_pattern` that is adjacent to a refusal, or that precedes an acknowledgement."""
    apologies = rf"(?:(?:{_APOLOGY}){_SEPARATOR}+)*"
    return text.str.replace(
        rf"^({_SEPARATOR}*{apologies}(?:{_REFUSAL})[^.!\n]*?)[,.!;\n]{_SEPARATOR}*(?:so{_SEPARATOR}+)?{label_pattern}{_SEPARATOR}*$",
        "$1",
    ).str.replace_all(rf"\b{label_pattern}({_SEPARATOR}+{apologies}(?:{_REFUSAL}|{_ACKNOWLEDGEMENT}))", "$1")
