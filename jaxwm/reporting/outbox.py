"""A local folder for reports, whose writers append to files and start programs."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from jaxwm import files


class Outbox:
    """Where reports go: `local` is the run folder, or a scratch folder copied to its bucket."""

    def __init__(self, folder: Path, keeps: Iterable[str]) -> None:
        """The files that it `keeps` are carried on from an earlier process."""
        self._folder = folder
        self._is_copy = not files.is_local(folder)
        self.local = Path(tempfile.mkdtemp()) / folder.name if self._is_copy else folder
        self._sent: dict[Path, tuple[int, int]] = {}
        if self._is_copy:
            self.local.mkdir()
            for name in keeps:
                if (folder / name).exists():
                    (self.local / name).write_bytes((folder / name).read_bytes())

    def send(self, pattern: str = "*") -> None:
        """Copies the matching files that have changed. W&B sends its own."""
        for path in self.local.rglob(pattern) if self._is_copy else ():
            name = path.relative_to(self.local)
            if name.parts[0] == "wandb" or not path.is_file():
                continue
            if self._sent.get(name) != (stamp := (path.stat().st_size, path.stat().st_mtime_ns)):
                files.write_bytes(self._folder / name, path.read_bytes())
                self._sent[name] = stamp

    def close(self) -> None:
        """Deletes the scratch folder."""
        if self._is_copy:
            shutil.rmtree(self.local.parent, ignore_errors=True)
