"""The `agent.precision` key, which all agents with an actor or a critic share."""

import dataclasses

from jaxwm.models.layers import Precision


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    """A setting that an agent's config inherits."""

    # The type in which hidden layers compute. Parameters, outputs and losses stay in float32.
    precision: Precision = "float32"
