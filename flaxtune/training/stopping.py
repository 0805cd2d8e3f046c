"""Stopping a run: on a signal, or because its loss has diverged."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator, Mapping

from flaxtune.errors import InputError

DIVERGENCE_LOSS_RATIO = 100


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A second signal reaches the previous handler."""
    stop_requested = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        stop_requested.set()
        restore_handlers()

    for number in signal_numbers:
        signal.signal(number, request_stop)
    try:
        yield stop_requested
    finally:
        restore_handlers()


def check_loss(
    loss: float | None, reference_loss: float, step: int, learning_rates: Mapping[str, float]
) -> None:
    """Raise if `loss` is not finite, or exceeds `DIVERGENCE_LOSS_RATIO` times `reference_loss`."""
    if loss is not None and math.isfinite(loss) and loss <= DIVERGENCE_LOSS_RATIO * reference_loss:
        return
    rates_text = ", ".join(f"{group} {learning_rate:.3g}" for group, learning_rate in learning_rates.items())
    raise InputError(
        f"Training diverged at step {step}: the loss is {math.nan if loss is None else loss:.4g}, "
        f"at the learning rates {rates_text}. The last good checkpoint is kept. "
        "Lower the learning rates, with a new --out."
    )
