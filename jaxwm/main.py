"""The `jaxwm` command. With no subcommand, it trains."""

import os
import signal
import sys
from collections.abc import Sequence

from jaxwm import files
from jaxwm.cli import arguments
from jaxwm.errors import Interrupted, LostHostError, RunError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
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
        if not files.is_bucket_failure(error):
            raise
        print(f"error: cannot reach the bucket: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
