"""The shipped configs. A wheel holds them here; a clone keeps them in its `configs` folder."""

from pathlib import Path

_root = Path(__file__).parents[2]
if (_root / "pyproject.toml").exists():
    __path__.append(str(_root / "configs"))
