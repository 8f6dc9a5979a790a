"""A stand-in for Google Cloud Storage: whole objects by name, with no folders, append or rename."""

import contextlib
import io
from pathlib import PurePosixPath
from unittest import mock
from urllib.parse import quote, unquote

import fsspec
from etils.epath import backend


class Store(fsspec.AbstractFileSystem):
    """Each object is a file in `root`, so that several processes can share them."""

    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, root, **options):
        super().__init__(**options)
        self.root = root

    def names(self):
        return sorted(unquote(path.name) for path in self.root.iterdir())

    def add_placeholders(self):
        """An empty object `folder/` for every folder, as the Cloud console and gcsfuse make."""
        for name in self.names():
            for folder in PurePosixPath(name).parents[:-2]:
                (self.root / quote(f"{folder}/", safe="")).touch()

    def ls(self, path, detail=True, **_):
        path, entries = self._strip_protocol(path), {}
        for name in self.names():
            if name.startswith(f"{path}/") or name == path:
                shown = "/".join(name.split("/")[: path.count("/") + 2])
                kind = "file" if shown == name else "directory"
                if name == f"{path}/":  # As gcsfs lists a folder's placeholder.
                    shown, kind = path, "directory"
                entries[shown] = {"name": shown, "type": kind, "size": 0}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values()) if detail else list(entries)

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            return io.BytesIO(self._object(path).read_bytes())
        assert mode == "wb", "objects cannot be appended to"
        return Upload(self._object(path))

    def rm_file(self, path):
        self._object(path).unlink(missing_ok=True)

    def mv(self, *_, **__):
        raise AssertionError("objects cannot be renamed")

    def _object(self, path):
        return self.root / quote(self._strip_protocol(path), safe="")


class Upload(io.BytesIO):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def close(self):
        if not self.closed:
            self.target.write_bytes(self.getvalue())
        super().close()


@contextlib.contextmanager
def serving(root):
    """Every gs:// path in the block goes to the stand-in, and none to the network."""
    root.mkdir(exist_ok=True)
    store = Store(root)
    with (
        mock.patch.object(backend.fsspec_backend, "_get_filesystem", lambda _: store),
        mock.patch("etils.epath.gpath._is_tf_installed", lambda: False),
    ):
        yield store
