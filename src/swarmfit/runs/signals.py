"""Deferring Ctrl-C, SIGTERM and a scheduler's time-limit signal until a checkpoint is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name)]


class DeferredSignals:
    """Records signals, and forwards them later to the handlers of the host program.

    A host's handler decides whether the process stops. Submitit's ignores SIGTERM, because the
    SIGUSR2 on which it requeues the job and exits comes later.

    Attributes:
        pending: The signals that were received and not yet forwarded.
    """

    def __init__(self) -> None:
        self.pending: set[int] = set()
        self._host_handlers: dict[int, Any] = {
            number: signal.getsignal(number) for number in SIGNALS if number != signal.SIGINT
        }

    def has_host_handler(self, signal_number: int) -> bool:
        """Return whether the host handles `signal_number`. SIGINT is never left to the host."""
        return callable(self._host_handlers.get(signal_number))

    def forward_signals(self, signal_numbers: set[int]) -> None:
        """Remove `signal_numbers` from `pending`, and call the host's handlers for them."""
        self.pending -= signal_numbers
        for signal_number in filter(self.has_host_handler, sorted(signal_numbers)):
            self._host_handlers[signal_number](signal_number, None)

    @contextmanager
    def intercept_signals(
        self, on_signal: Callable[[int], None] = lambda _: None
    ) -> Iterator[None]:
        """Record each signal and call `on_signal` with it. A second SIGINT is not deferred."""

        def handle_signal(signal_number: int, _: object) -> None:
            if signal_number == signal.SIGINT:
                signal.signal(signal_number, previous_handlers[signal_number])
            self.pending.add(signal_number)
            on_signal(signal_number)

        is_main_thread = threading.current_thread() is threading.main_thread()
        signals = SIGNALS if is_main_thread else []
        previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
            self.forward_signals(set(self.pending))
