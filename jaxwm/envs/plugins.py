"""The packages that add tasks to Gymnasium when they are imported."""

import importlib
import importlib.util
import re
from typing import NamedTuple

import gymnasium

from jaxwm.envs import robotics
from jaxwm.errors import UserError


class Plugin(NamedTuple):
    """A package that adds tasks to Gymnasium."""

    module: str
    extra: str  # Of jaxwm, which installs it.
    ids: str  # A regular expression for the start of its usual ids.


_ROBOTICS_IDS = r"Fetch|Hand(Reach|Manipulate)|AdroitHand|FrankaKitchen|(Point|Ant)Maze"
_PLUGINS = (
    Plugin("ale_py", "atari", r"ALE/|\w+NoFrameskip-"),
    Plugin("minigrid", "minigrid", r"MiniGrid-|BabyAI-"),
    Plugin("gymnasium_robotics", "robotics", _ROBOTICS_IDS),
)


def usual_for(task_id: str) -> list[Plugin]:
    """The plug-in whose ids look like this one, if there is one."""
    return [plugin for plugin in _PLUGINS if re.match(plugin.ids, task_id, re.IGNORECASE)]


def register(task_id: str) -> None:
    """Makes Gymnasium know the id, if a plug-in has it."""
    usual = usual_for(task_id)
    for plugin in usual or _PLUGINS:
        if task_id in gymnasium.registry:
            break
        if importlib.util.find_spec(plugin.module):
            importlib.import_module(plugin.module)
        elif usual:
            extra = plugin.extra
            raise UserError(f'gym/{task_id} needs the {extra} extra: pip install ".[{extra}]"')
    robotics.mend_if_loaded()
