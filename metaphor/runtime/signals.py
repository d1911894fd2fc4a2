"""Conversion of SIGINT, SIGTERM and SIGHUP to one `KeyboardInterrupt`, which is deferred while results are written."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from metaphor.errors import UserError

log = logging.getLogger(__name__)

RESUME_HINT = "Completed work is saved. Run the same command again to resume."
_SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _ShutdownHandler(threading.local):
    """The signal handler. Its state is thread-local, because Python runs handlers only in the main thread."""

    is_active = False
    is_requested = False
    is_deferred = False

    def __call__(self, *_: object) -> None:
        self.is_requested = True
        self.raise_pending_interrupt()

    def raise_pending_interrupt(self) -> None:
        """Raise unless an interrupt is already being handled. One that a library suppressed is raised again."""
        error = sys.exception()
        while error and not isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if self.is_requested and not self.is_deferred and not error:
            raise KeyboardInterrupt


_handler = _ShutdownHandler()


@contextmanager
def handle_shutdown_signals(*, is_exiting: bool = False) -> Iterator[None]:
    """Handle the shutdown signals within the block, except those that the caller ignores or handles.

    Args:
        is_exiting: Whether the process exits after the block. If so, signals after the first stay ignored.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in _SHUTDOWN_SIGNALS:
            if (previous := signal.getsignal(signal_number)) in (signal.SIG_DFL, signal.default_int_handler, _handler):
                previous_handlers[signal_number] = previous
    is_outermost, _handler.is_active = not _handler.is_active, True
    try:
        # A nested block reinstalls the handler, because importing Polars installs one that aborts running queries.
        for signal_number in previous_handlers:
            signal.signal(signal_number, _handler)
        yield
        _handler.raise_pending_interrupt()
    except BaseException as error:
        if not (is_outermost and _handler.is_requested) or isinstance(error, UserError):
            raise
        _handler.is_deferred = True
        log.error("Stopped. %s", RESUME_HINT)
        raise KeyboardInterrupt from None  # A library may have converted the interrupt to another exception.
    finally:
        if is_outermost:
            for signal_number, previous in previous_handlers.items():
                signal.signal(signal_number, signal.SIG_IGN if is_exiting and _handler.is_requested else previous)
            _handler.is_active = _handler.is_requested = _handler.is_deferred = False


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Within `handle_shutdown_signals`, postpone the `KeyboardInterrupt` until the end of the block."""
    was_deferred, _handler.is_deferred = _handler.is_deferred, True
    try:
        yield
    finally:
        _handler.is_deferred = was_deferred
    _handler.raise_pending_interrupt()
