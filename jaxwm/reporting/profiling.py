"""A JAX trace of a few seconds of training."""

import logging
import time
from pathlib import Path

import jax

from jaxwm.reporting.console import optional

log = logging.getLogger(__name__)

# A trace grows by megabytes a second, and viewers cut off a long one.
_SECONDS = 3


class Profile:
    """One trace, which starts after the first round of updates, since that one compiles."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start: float | None = None
        self._is_tracing = False

    def note_round(self) -> None:
        """Tells it that a round of updates has ended."""
        if self._start is None:
            self._start = time.monotonic()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host several times over.
            with optional("The profile"):
                jax.profiler.start_trace(self._folder, profiler_options=options)
                self._is_tracing = True
        elif time.monotonic() - self._start > _SECONDS:
            self.close()

    def close(self) -> None:
        """Writes the trace, if one is under way."""
        if self._is_tracing:
            self._is_tracing = False
            with optional("The profile"):
                jax.profiler.stop_trace()
                log.info("Wrote a trace to %s.", self._folder)
