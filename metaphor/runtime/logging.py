"""Terminal output. All of it passes through this module, which redacts secrets and escapes control characters."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from metaphor.errors import sanitize_text

if TYPE_CHECKING:
    from rich.text import Text

log = logging.getLogger("metaphor")


def print_line(text: str) -> None:
    """Print a sanitized line of results to stdout."""
    print(sanitize_text(text))


def make_text(text: str, style: str = "") -> Text:
    """Return sanitized text for a Rich console or table. It is never parsed as markup."""
    from rich.text import Text

    return Text(sanitize_text(text), style=style)


class _SanitizingHandler(logging.Handler):
    """Sanitize each record before the other handlers receive it. A logger's filter would miss child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = sanitize_text(record.getMessage()), ()


class _StderrHandler(logging.Handler):
    """Look up `sys.stderr` for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def configure_logging() -> Iterator[None]:
    """Sanitize the package's log records, and write them to stderr unless the caller has configured a handler."""
    with ExitStack() as cleanup:
        if not log.hasHandlers():
            cleanup.callback(log.setLevel, log.level)
            log.setLevel(log.level or logging.INFO)
            log.addHandler(stderr_handler := _StderrHandler())
            cleanup.callback(log.removeHandler, stderr_handler)
        log.handlers = [sanitizer := _SanitizingHandler(), *log.handlers]
        cleanup.callback(log.removeHandler, sanitizer)
        yield
