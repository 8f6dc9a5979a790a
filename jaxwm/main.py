"""The `jaxwm` command. With no subcommand, it trains."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

from jaxwm import files
from jaxwm.cli import arguments
from jaxwm.errors import Interrupted, LostHostError, RunError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    _collect_garbage_rarely()
    try:
        options = arguments.parse(sys.argv[1:] if argv is None else argv)
        options.handler(options)
    except Interrupted as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if isinstance(error, LostHostError):
            os._exit(1)  # On its way out, JAX would wait minutes for that host.
        return 2 if isinstance(error, UserError) else 1
    except Exception as error:
        cause = _outside_cause(error)
        if not cause:
            raise
        print(f"error: {cause}", file=sys.stderr)
        return 1
    return 0


def _outside_cause(error: Exception) -> str | None:
    """One line for a failure that is no fault in the code, and so needs no traceback."""
    text = str(error).partition("\n")[0]
    if isinstance(error, MemoryError) or text.startswith("RESOURCE_EXHAUSTED"):
        return f"out of memory; lower the batch, the layers or the candidates. {text}"
    if text.startswith("Unable to initialize backend"):
        return f"{text}. JAX_PLATFORMS=cpu leaves the accelerator out"
    if files.is_bucket_failure(error):
        return f"cannot reach the bucket: {error}"
    return None


def _collect_garbage_rarely() -> None:
    """Makes garbage collection rare: each pass scans the many objects that tracing leaves."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # Python would scan them several times more as it exits.


if __name__ == "__main__":
    sys.exit(main())
