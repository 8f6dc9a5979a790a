"""SAC with random crops of stacked frames: RAD (Laskin et al. 2020).

Its variants are CoRe's.
"""

from jaxwm import Config
from jaxwm.configs import core


def get_config(variant: str = "") -> Config:
    """There is no model, and a batch holds single steps."""
    size = {"cpu": 128, "distracted": 128, "debug": 6}.get(variant, 512)
    changes = {"agent.model.kind": "none", "agent.view.frames": 3}
    return core.with_changes(
        variant, changes | {"schedule.batch_size": size, "schedule.batch_length": 2}
    )
