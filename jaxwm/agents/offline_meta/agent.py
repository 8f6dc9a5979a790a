"""Offline meta-RL: one policy for all tasks, told its task by the embedding of a few episodes.

Each step of the encoder moves the embeddings to which the policy was fitted. Zhang et al. 2025
limit this shift by stepping the encoder less often than the policy.
"""

import dataclasses
import functools
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp

from jaxwm.agents import dqn
from jaxwm.agents.base import EMBEDDING, AgentConfig, Arrays, Metrics
from jaxwm.agents.brac import DivergenceConfig, Regularised, Unregularised
from jaxwm.agents.cql import ConservatismConfig, Conservative
from jaxwm.agents.iql import UNUSED_KEYS as IQL_UNUSED_KEYS
from jaxwm.agents.iql import ExpectileConfig, Implicit
from jaxwm.agents.offline_meta.task_encoder import TaskEncoder, TaskEncoderConfig
from jaxwm.agents.parts.critics import ActorConfig, ActorCritic, CriticConfig
from jaxwm.agents.parts.inputs import InputConfig, Inputs
from jaxwm.agents.parts.model_free import network_settings
from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.sac import EntropyConfig, SoftActorCritic, SoftConfig
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.data.draws import Draw
from jaxwm.data.rows import TASK, Rows, blank, layout
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.models.heads import Features
from jaxwm.models.task_encoders import Context
from jaxwm.settings import Batch, Fraction


@dataclasses.dataclass(frozen=True)
class OfflineMetaConfig(SoftConfig, AgentConfig):
    """The defaults are those of the authors' code, with the encoder delayed."""

    # `unregularised` is BRAC as that code runs it, with no divergence. Discrete actions need `dqn`.
    learner: Literal["unregularised", "brac", "sac", "cql", "iql", "dqn"] = "unregularised"
    # Tasks in a batch, drawn with replacement. Each gives `schedule.batch_size` steps.
    tasks: Batch = 16
    # The probability of a random action while DQN gathers a context.
    exploration: Fraction = 0.3
    encoder: TaskEncoderConfig = TaskEncoderConfig()
    actor: ActorConfig = ActorConfig(period=1)
    critic: CriticConfig = CriticConfig(target_period=1)
    entropy: EntropyConfig = EntropyConfig(1.0, optimiser=OptimiserConfig(0.0))
    brac: DivergenceConfig = DivergenceConfig()
    cql: ConservatismConfig = ConservatismConfig()
    iql: ExpectileConfig = ExpectileConfig()

    keeps_dataset = adapts = True
    acting_keys = ("agent.precision", "agent.encoder.episodes", "agent.encoder.noisy_acting")
    online_keys = ("replay.capacity",)

    def build(self, spec: Spec) -> "OfflineMeta":
        if spec.images:
            raise UserError("offline meta-RL reads no images; set env.observation=state")
        if spec.action.choices and self.learner != "dqn":
            raise UserError("this environment's actions are discrete; set agent.learner=dqn")
        return OfflineMeta(self, spec)

    def build_learner(self, spec: Spec) -> ActorCritic:
        """What `learner` names."""
        size = spec.action.size
        builders: dict[str, Any] = {
            "unregularised": lambda: Unregularised(self, size),
            "brac": lambda: Regularised(self, self.brac, size),
            "sac": lambda: SoftActorCritic(self, size),
            "cql": lambda: Conservative(self, self.cql, size),
            "iql": lambda: Implicit(self, self.iql, size),
            "dqn": lambda: dqn.DeepQ(self, spec, self.exploration),
        }
        return builders[self.learner]()

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = self.encoder.unused() | {
            "schedule.batch_length": "this agent learns from steps and whole episodes",
            "agent.critic.trunk_target_rate": "there are no images",
        }
        others = {"brac", "cql", "iql"} - {self.learner}
        keys |= {f"agent.{name}.*": f"agent.learner is not {name}" for name in others}
        if self.learner == "dqn":
            return keys | dqn.UNUSED_KEYS | {"agent.entropy.*": "DQN has no entropy bonus"}
        keys["agent.exploration"] = "agent.learner is not dqn"
        if not self.entropy.optimiser.learning_rate:
            tuning = "agent.entropy.target", "agent.entropy.max_*", "agent.entropy.optimiser.[!l]*"
            keys |= dict.fromkeys(tuning, "agent.entropy.optimiser.learning_rate is 0")
        return keys | (IQL_UNUSED_KEYS if self.learner == "iql" else {})

    def weight_settings(self, spec: Spec) -> dict[str, dict[str, Any]]:
        names = ("kind", "objective")
        encoder = {f"agent.encoder.{name}": getattr(self.encoder, name) for name in names}
        return network_settings(self) | {"encoder": encoder}


class OfflineMeta:
    """The learner reads each state with its task's embedding, through which no gradient passes."""

    def __init__(self, config: OfflineMetaConfig, spec: Spec) -> None:
        self.config, self.spec, self._inputs = config, spec, Inputs(InputConfig(), spec)
        state_size = sum(entry.shape[0] for entry in spec.entries)
        self.encoder = TaskEncoder(config.encoder, state_size, config.precision)
        self.learner, self.context_episodes = config.build_learner(spec), config.encoder.episodes
        self._deciding = "critic" if config.learner == "dqn" else "actor"

    def init(self, key: jax.Array) -> Learned:
        keys, context = jax.random.split(key, 3), self._context(blank(layout(self.spec), 1, 1, 2))
        fixed = jax.random.uniform(keys[0], (self.config.encoder.size,), minval=-1)
        state = Learned.empty({}).holding(findings={"fixed_embedding": fixed})
        state = self.encoder.init(state, context, keys[1])
        return self.learner.init(state, _joined(context.now[:, 0], fixed[None]), keys[2])

    def phases(self, budget: Budget) -> list[Phase]:
        """The encoder's pretraining, if it has any, and then `updates`."""
        encoder, steps = self.config.encoder, budget.schedule.batch_size
        if budget.steps:
            raise UserError("offline meta-RL collects nothing, so steps must be 0")
        if encoder.objective == "classifier" and budget.tasks not in (0, encoder.classes):
            raise UserError(
                f"there are {budget.tasks} training tasks; set agent.encoder.classes to that"
            )
        if encoder.objective == "metric" and self.config.tasks < 2:
            raise UserError("the metric loss compares tasks, so agent.tasks must be at least 2")

        def draw(steps: int, contexts: int) -> Draw:
            episodes = contexts * encoder.episodes
            return Draw.of_tasks(self.config.tasks, steps, episodes, budget.longest_episode)

        contexts = encoder.repeats if encoder.schedule == "repeated" else 1
        update = functools.partial(self.update, steps=steps, contexts=contexts)
        pretrain = Job("encoder", self.pretrain, draw(0, 1))
        pretraining = encoder.pretraining * (encoder.schedule == "pretrained")
        return [
            Phase("encoder", [pretrain], pretraining, evaluates=False, provides="encoder"),
            Phase("offline", [Job(UPDATE, update, draw(steps, contexts))], budget.updates),
        ]

    def pretrain(self, state: Learned, batch: Rows, key: jax.Array) -> tuple[Learned, Metrics]:
        """One step of the encoder alone."""
        context = self._context(_paired(batch))
        return self.encoder.fit(state, context, _tasks(batch), self.encoder.noise(context, key))

    def update(
        self, state: Learned, batch: Rows, key: jax.Array, steps: int = 0, contexts: int = 1
    ) -> tuple[Learned, Metrics]:
        """`batch`, [B, 2N, ...], holds pairs of rows: `steps` for the learner, then `contexts`."""
        config, (encoder_key, learner_key) = self.config.encoder, jax.random.split(key)
        pairs, task = _paired(batch), _tasks(batch)
        fresh = jax.tree.map(
            lambda x: jnp.stack(jnp.split(x[:, steps:], contexts, 1)), self._context(pairs)
        )
        inputs = fresh, self.encoder.noise(fresh, encoder_key)

        def fit(state: Learned, inputs: Any) -> tuple[Learned, Metrics]:
            return self.encoder.fit(state, inputs[0], task, inputs[1])

        if contexts > 1:
            state, _ = state.scan(fit, jax.tree.map(lambda x: x[:-1], inputs))
        last = jax.tree.map(lambda x: x[-1], inputs)
        embedding, metrics = self.encoder.embed(state.params["encoder"], *last), Metrics()
        if config.schedule != "pretrained":
            is_due = config.schedule != "delayed" or state.updates % config.period == 0
            state, metrics = state.when(is_due, lambda state: fit(state, last))

        own = self._inputs.transitions(pairs.map(lambda x: jax.lax.collapse(x[:, :steps], 0, 2)))
        now, then = (_joined(x.vector, embedding.repeat(steps, 0)) for x in (own.now, own.then))
        state, more, _ = self.learner.update(
            state, own._replace(now=now, then=then), then, learner_key
        )
        return state.counted(), metrics | more

    def policy(self, state: Learned) -> Any:
        return state.select("encoder", self._deciding), state.findings["fixed_embedding"]

    def embed(self, policy: Any, steps: Rows, key: jax.Array) -> jax.Array:
        """See `Adapter`."""
        context, is_noisy = self._context(steps), self.config.encoder.noisy_acting
        noise = self.encoder.noise(context, key if is_noisy else None)
        return self.encoder.embed(policy[0]["encoder"], context, noise)

    def initial_carry(self, count: int) -> Any:
        return ()

    def act(
        self, policy: Any, carry: Any, observation: Arrays, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Any, Arrays]:
        (params, fixed), now = policy, self._inputs.observe((), observation)[0].vector
        embedding = observation.get(EMBEDDING, fixed[None].repeat(len(now), 0))
        action = self.learner.decide(params[self._deciding], _joined(now, embedding), key, explore)
        if self.config.encoder.objective != "reconstruction":
            return action, carry, {}
        reward = self.encoder.predict_reward(params["encoder"], embedding, now, action)
        return action, carry, {"predicted_reward": reward}

    def _context(self, pairs: Rows) -> Context:
        """Of steps, [B, T, 2, ...]."""
        chex.assert_shape(pairs.reward, (None, None, 2))
        x = jax.vmap(self._inputs.transitions)(pairs)
        reward, is_terminal = x.reward[..., None], x.is_terminal[..., None]
        return Context(x.now.vector, x.action, reward, x.then.vector, is_terminal, x.weight > 0)


def _paired(batch: Rows) -> Rows:
    """[B, 2N, ...] to [B, N, 2, ...]."""
    return batch.map(lambda x: x.reshape(len(x), -1, 2, *x.shape[2:]))


def _tasks(batch: Rows) -> jax.Array:
    return batch.extras[TASK][:, 0].astype(int)


def _joined(states: jax.Array, embeddings: jax.Array) -> Features:
    return Features(jnp.concatenate([states, embeddings], -1))
