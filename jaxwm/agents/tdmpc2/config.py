"""TD-MPC2's settings."""

import dataclasses
from typing import Annotated, ClassVar

from jaxwm.agents.base import AgentConfig, PrecisionConfig
from jaxwm.agents.parts.preprocessing import CropConfig
from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.agents.tdmpc2.model import LatentModelConfig
from jaxwm.aliases import Settings
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.planning import mppi
from jaxwm.settings import (
    FOR_COLLECTING,
    FOR_IMAGES,
    Fraction,
    Needs,
    NonNegative,
    Range,
    Several,
    Updates,
)

_IF_PLANNING = Needs("agent.plans")
_PUBLISHED_SHIFT = 3


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """Weights of the model's losses."""

    # The weight of the squared error between predicted and encoded latents.
    consistency: NonNegative = 20.0
    # The weight of the reward's cross-entropy.
    reward: NonNegative = 0.1
    # The weight of the Q functions' cross-entropy.
    value: NonNegative = 0.1
    # The weight of the termination head's cross-entropy.
    termination: Annotated[NonNegative, Needs("agent.model.termination")] = 1.0
    # Each step of a sequence counts this much of the one before, also for the policy prior.
    decay: Fraction = 0.5


@dataclasses.dataclass(frozen=True)
class PriorConfig:
    """How the policy prior learns."""

    # The weight of its entropy, beside Q divided by the running scale.
    entropy: NonNegative = 1e-4
    # The share by which the running scale moves towards the spread of a batch's Q values.
    scale_rate: Fraction = 0.01
    # The weight of TD-M(PC)^2's pull towards what the planner did (Lin et al. 2025). Theirs is 1.
    follow_planner: Annotated[NonNegative, _IF_PLANNING, FOR_COLLECTING] = 0.0
    # The weight of its output's mean square before the tanh, which keeps that from saturating.
    saturation_penalty: NonNegative = 0.0
    # The most steps of each sequence along which it learns, beside the start. By default, all.
    steps: Several | None = None
    optimiser: OptimiserConfig = OptimiserConfig(3e-4, epsilon=1e-5, clip=20.0)


@dataclasses.dataclass(frozen=True)
class TDMPC2Settings(PrecisionConfig, AgentConfig):
    """Everything of `TDMPC2Config` but how to build the agent."""

    # The discount of one decision. The preset derives it from the length of an episode.
    discount: Fraction = 0.99
    # Acts by planning. Otherwise the policy prior acts alone, which is far quicker.
    plans: bool = True
    # The search starts from the mean of the prior's proposals, and its own last mean is the plan.
    # Otherwise it starts from the last decision's mean, and one of its elites is drawn.
    refines_prior: Annotated[bool, _IF_PLANNING] = False
    # The deviation of the noise on actions in training. By default the search's, or the prior's.
    exploration: NonNegative | None = None
    # Favours the replay's newer steps. A window's age, as a share of the oldest's, is a uniform
    # number to this power.
    recency: Annotated[float, Range(1, 100), FOR_COLLECTING] = 1.0
    # The lambda of Q's targets. At 0 they look one step ahead, and at 1 to the sequence's end.
    trace: Fraction = 0.0
    # The deviation of noise that smooths the action in Q's targets, as in TD3.
    target_noise: NonNegative = 0.0
    # Further updates in the first round. The preset makes one for each random decision.
    first_updates: Annotated[Updates, FOR_COLLECTING] = 2500
    # The share by which the target Q functions move towards the learned ones in each update.
    target_rate: Fraction = 0.01
    # The encoder's learning rate, as a share of the model's.
    encoder_rate: NonNegative = 0.3
    view: Annotated[CropConfig, FOR_IMAGES] = CropConfig(frames=3, crop=1.0)
    model: LatentModelConfig = LatentModelConfig()
    loss: LossConfig = LossConfig()
    optimiser: OptimiserConfig = OptimiserConfig(3e-4, clip=20.0)
    prior: PriorConfig = PriorConfig()
    planner: Annotated[mppi.MPPIConfig, _IF_PLANNING] = mppi.MPPIConfig()

    takes_raw_inputs: ClassVar[bool] = False
    takes_hindsight: ClassVar[bool] = True
    benchmarks: ClassVar[tuple[str, ...]] = ("dmc/*",)
    acting_keys: ClassVar[tuple[str, ...]] = (
        "agent.plans",
        "agent.planner",
        "agent.refines_prior",
        "agent.precision",
        "agent.model.convolution",
    )
    exploring_keys: ClassVar[tuple[str, ...]] = ("agent.exploration",)

    def check(self) -> None:
        """Refuses to refine proposals that do not exist."""
        if self.plans and self.refines_prior and not self.planner.proposals:
            raise UserError("agent.refines_prior needs agent.planner.proposals of at least 1")

    def defaults_for(self, env: EnvConfig) -> Settings:
        return {
            "agent.model.keep_edges": not env.has_empty_edges,
            "agent.view.padding": _PUBLISHED_SHIFT if env.has_empty_edges else None,
        }

    def describe_image(self, shape: tuple[int, ...]) -> str:
        return self.view.describe(shape)

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {}
        if spec.action.size < mppi.LONG_ACTION:
            keys["agent.planner.long_action_iterations"] = "the action has fewer than 20 entries"
        encoder = self.model.encoder if spec.vectors else ()
        if None not in (encoder, self.model.hidden, self.model.latent, self.model.q_count):
            keys["agent.model.size"] = "each size that it would give is set"
        if not self.view.has_room:
            keys["agent.view.random_crop"] = "the crop cannot move"
        return keys

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        latent: Settings = {"agent.model.simnorm": self.model.simnorm}
        bins = {
            f"agent.model.{key}": getattr(self.model, key)
            for key in ("bins", "bin_limit", "linear_bins")
        }
        view = {"agent.view.crop": self.view.crop, "agent.model.keep_edges": self.model.keep_edges}
        encoder = latent | (view if spec.images else {})
        return {"reward": bins, "q": bins, "encoder": encoder, "dynamics": latent}

    def for_one_update(self, rows_per_decision: float) -> Settings:
        return {"agent.first_updates": 0}
