"""Keeps a run folder to one writer.

A lock refuses a second writer, and dies with its process. Buckets and some cluster file systems
have no locks, or none between nodes. There the newest writer wins, and the older one stops before
its next save. A marker file would outlive a killed job, and keep its successor out.
"""

import contextlib
import errno
import fcntl
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxwm import files
from jaxwm.errors import RunError, UserError

_LOCK_FILE = ".lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder, and keeps other writers out where its file system can."""
    with contextlib.ExitStack() as stack:
        try:
            if files.is_local(folder):
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / _LOCK_FILE).open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is training in {folder}") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise UserError(f"cannot write to {folder}: {error.strerror}") from error
        yield


def take_over(folder: Path) -> Callable[[], None]:
    """Makes this process the newest writer. Returns a check that it still is."""
    path = folder / _LOCK_FILE
    token = uuid.uuid4().hex
    path.write_text(token)

    def require_newest() -> None:
        if path.exists() and path.read_text() != token:
            raise RunError(f"another process has taken over {folder}, so this one stops")

    return require_newest
