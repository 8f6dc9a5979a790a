"""jaxwm's dataset format: a folder with `dataset.json` and one npz file of rows per episode."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxwm import files
from jaxwm.data.rows import Rows, layout
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError

_HEADER = "dataset.json"
# Settings that change what an environment shows or does, but not its spec.
_SCENE_KEYS = ("camera", "rendering", "options")


@dataclasses.dataclass(frozen=True)
class DatasetConfig:
    """The `dataset` section of a config."""

    # Recorded episodes that a new run puts into its replay first.
    path: str | None = None
    # Leaves out faulty episodes and counts them, instead of refusing the dataset.
    skip_faulty: bool = False


def write_header(folder: Path, spec: Spec, env: EnvConfig) -> None:
    """Starts a dataset."""
    header = {"env": env.name, "action_repeat": env.action_repeat, "spec": dataclasses.asdict(spec)}
    files.write_json(folder / _HEADER, header | {key: getattr(env, key) for key in _SCENE_KEYS})


def write_episode(folder: Path, number: int, rows: Rows) -> None:
    """Adds one episode, [T + 1, ...], to a dataset."""
    files.write_arrays(folder / f"episode-{number:06d}.npz", rows.named())


class Dataset:
    """Reads and checks one episode at a time, so that its size is limited only by the disk."""

    def __init__(self, path: str | Path, *, skip_faulty: bool = False) -> None:
        self.path, self._skip_faulty = Path(path).expanduser(), skip_faulty
        if not (self.path / _HEADER).is_file():
            raise UserError(f"{self.path} is not a dataset: it has no {_HEADER}")
        header = files.read_json(self.path / _HEADER)
        try:
            self.env_name: str = header["env"]
            self.action_repeat: int = header["action_repeat"]
            self.spec = Spec.from_json(header["spec"])
            self._layout = layout(self.spec)
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path / _HEADER} is incomplete: {error}") from error
        self._scene = {"name": self.env_name} | {k: header[k] for k in _SCENE_KEYS if k in header}
        self.faults: list[str] = []

    def differences(self, env: EnvConfig) -> list[str]:
        """The settings under which it was recorded, where `env` has others."""
        return [f"env.{k}={value}" for k, value in self._scene.items() if getattr(env, k) != value]

    def episodes(self) -> Iterator[Rows]:
        """Each episode, [T + 1, ...], in order. Afterwards `faults` lists the skipped ones."""
        self.faults = []
        paths = sorted(self.path.glob("episode-*.npz"), key=lambda path: (len(path.name), path))
        for path in paths:
            try:
                yield _checked(files.read_arrays(path), self._layout, path)
            except UserError as error:
                if not self._skip_faulty:
                    raise
                self.faults.append(str(error))
        if len(self.faults) == len(paths):
            raise UserError(f"{self.path} holds no usable episode")

    def summary(self) -> dict[str, Any]:
        """Counts and returns. A step is one decision."""
        returns, steps, terminated = [], 0, 0
        for rows in self.episodes():
            returns.append(float(rows.reward.sum(dtype=np.float64)))
            steps += len(rows.reward) - 1
            terminated += int(rows.is_terminal[-1])
        return {
            "env": self.env_name,
            "action_repeat": self.action_repeat,
            "episodes": len(returns),
            "steps": steps,
            "terminated": terminated,
            "truncated": len(returns) - terminated,
            "skipped": len(self.faults),
            "mean_return": float(np.mean(returns)),
            "min_return": min(returns),
            "max_return": max(returns),
        }


def _checked(arrays: dict[str, np.ndarray], expected: dict[str, Any], path: Path) -> Rows:
    if missing := [name for name in expected if name not in arrays]:
        raise UserError(f"{path}: {missing[0]!r} is missing")
    length = arrays["reward"].size
    for name, (shape, dtype) in expected.items():
        array = arrays[name]
        if array.shape != (length, *shape):
            raise UserError(f"{path}: {name!r} has shape {array.shape}, not {(length, *shape)}")
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise UserError(f"{path}: {name!r} holds values that are not finite numbers")
        with np.errstate(over="ignore"):
            arrays[name] = array.astype(dtype, copy=False)
        fits = np.isfinite(arrays[name]) if dtype.kind == "f" else arrays[name] == array
        if not fits.all():
            raise UserError(f"{path}: {name!r} holds values that do not fit {dtype}")
    rows = Rows.from_named({name: arrays[name] for name in expected})
    if not length or not rows.is_first[0] or rows.is_first[1:].any():
        raise UserError(f"{path}: 'is_first' must be set on the first row and no other")
    if not rows.is_last[-1] or rows.is_last[:-1].any() or rows.is_terminal[:-1].any():
        raise UserError(f"{path}: 'is_last' and 'is_terminal' must mark the last row and no other")
    if rows.action[0].any() or rows.reward[0]:
        raise UserError(f"{path}: 'action' and 'reward' lead to their row, so row 0 must be zero")
    if np.abs(rows.action).max() > 1:
        raise UserError(f"{path}: 'action' must be scaled to [-1, 1]")
    return rows
