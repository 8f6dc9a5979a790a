"""The sections of a config that belong to the run, and not to its agent, task or data."""

import dataclasses
from typing import Annotated, Literal

from jaxwm.aliases import Json
from jaxwm.envs.config import GoalConfig
from jaxwm.errors import UserError
from jaxwm.settings import (
    FOR_COLLECTING,
    FOR_META_RL,
    PATH,
    RESUMABLE,
    Batch,
    Count,
    Environments,
    Natural,
    Needs,
)

Context = Literal["offline", "policy", "random", "mismatched"]

_IF_PLAYED = Needs("plays_policies", "evaluation.contexts lacks policy")
_WITHOUT_ENV = Needs("run.env.exists", "the run is scored in its environment", one_of=(False,))


@dataclasses.dataclass(frozen=True)
class EvaluationConfig:
    """How the policy is scored, without exploration, during training."""

    # Episodes in an evaluation. For meta-RL, in each task.
    episodes: Batch = 10
    # Environments that run evaluation episodes side by side.
    envs: Environments = 1
    # Cuts off an evaluation episode after this many simulator steps.
    max_steps: Count = 100_000
    # For meta-RL, where contexts come from. The first gives `eval/return`, on held-out tasks.
    contexts: Annotated[tuple[Context, ...], FOR_META_RL] = ("offline",)
    # Run folders or exports, or patterns for them, that gather `policy` contexts.
    policies: Annotated[tuple[str, ...], FOR_META_RL, _IF_PLAYED] = ()
    # Where predictions on data are scored: the rows that a model reads before it runs free. By
    # default 50, or a quarter of a short episode.
    context: Annotated[Batch | None, _WITHOUT_ENV] = None
    goals: Annotated[GoalConfig, Needs("agent.takes_goals", "this agent takes none")] = GoalConfig()

    @property
    def plays_policies(self) -> bool:
        """Whether other policies gather some of the contexts."""
        return "policy" in self.contexts

    def check(self) -> None:
        """Refuses to evaluate with no context."""
        if not self.contexts or len(set(self.contexts)) < len(self.contexts):
            raise UserError("evaluation.contexts must name one or more different kinds")


@dataclasses.dataclass(frozen=True)
class ReportConfig:
    """What a person looks at. None of it changes what is learned."""

    # Evaluation episodes shown beside the model's predictions. 0 turns these pictures off.
    episodes: Natural = 5
    # Observations that the model sees before it predicts open loop.
    context: Batch = 5
    # Decisions after which the plan video makes its plan. Short episodes lower it.
    plan_step: Natural = 120
    # Also saves every frame of the evaluation video as a PNG file.
    frames: bool = False
    # Evaluation episodes that are filmed during training.
    videos: Natural = 0
    # Writes the step, return, rewards and info under each frame of an episode's video.
    captions: bool = True
    # The newest evaluations whose pictures are kept.
    keep: Count = 10
    # Shows the first training environment in a window.
    live: Annotated[bool, FOR_COLLECTING] = False
    # Writes a JAX trace of the last phase's first seconds into the run folder. Also `--profile`.
    profile: bool = False
    # Writes report.html after each evaluation.
    page: bool = True
    # Says what is wrong with a run that does not learn. It plays one evaluation at random.
    diagnose: bool = True
    # Writes TensorBoard events.
    tensorboard: bool = True
    # Logs to this Weights & Biases project.
    wandb_project: str | None = None


@dataclasses.dataclass(frozen=True)
class WarmStartConfig:
    """Starts a new run from other weights. A run that has a checkpoint resumes from that."""

    # The run folder or export whose weights a new run starts from.
    path: Annotated[str | None, PATH] = None
    # The parts that a warm start takes, such as encoder,rssm. By default, all the weights.
    components: tuple[str, ...] = ()
    # Further components, each from a run of its own, as in `warm_start.parts.model=runs/first`.
    parts: dict[str, Json] = dataclasses.field(default_factory=dict)
    # Imports the agent that a source names, even if somebody else made it. That can run any code.
    trust: Annotated[bool, RESUMABLE, Needs("has_sources", "there is no warm start")] = False

    @property
    def has_sources(self) -> bool:
        """Whether there is anything to start from."""
        return bool(self.path or self.parts)

    def check(self) -> None:
        """Refuses components with nowhere to take them from."""
        if self.components and not self.path:
            raise UserError("warm_start.components needs warm_start.path")

    def sources(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each path with its components, where none means all. Later ones win."""
        whole = [(self.path, self.components)] if self.path else []
        paths = dict.fromkeys(map(str, self.parts.values()))
        return whole + [(p, tuple(k for k, x in self.parts.items() if str(x) == p)) for p in paths]
