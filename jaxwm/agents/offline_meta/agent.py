"""Offline meta-RL: one policy for all tasks, told its task by the embedding of a few episodes.

Each step of the encoder moves the embeddings to which the policy was fitted. Zhang et al. 2025
limit this shift by stepping the encoder less often than the policy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import chex
import jax
import jax.numpy as jnp
import optax

from jaxwm import settings
from jaxwm.agents import dqn, iql
from jaxwm.agents.base import (
    EMBEDDING,
    Agent,
    AgentConfig,
    Arrays,
    Decided,
    Evaluation,
    Metrics,
    Report,
)
from jaxwm.agents.cql import CQL, ConservatismConfig
from jaxwm.agents.iql import IQL, ExpectileConfig
from jaxwm.agents.offline_meta.task_encoder import (
    Context,
    RelabelConfig,
    Relabeller,
    TaskEncoder,
    TaskEncoderConfig,
)
from jaxwm.agents.parts import world_models
from jaxwm.agents.parts.actor_critic import ActorConfig, ActorCritic, CriticConfig, CriticUpdated
from jaxwm.agents.parts.model_free import network_settings
from jaxwm.agents.parts.preprocessing import Preprocessor, Transitions
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.sac import SAC, EntropyConfig, SoftConfig
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.aliases import Params, PyTree, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import TASK, Rows, blank, layout
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.heads import Critics, Features
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import Batch, Fraction, Needs, NonNegative, Several

# Behaviour-regularised actor-critic (Wu et al. 2019), with the dual form of the KL divergence.


@dataclasses.dataclass(frozen=True)
class DivergenceConfig:
    """The `agent.brac` section."""

    # The weight of the policy's divergence from the logged actions, in the actor's loss.
    weight: NonNegative = 0.2
    # The critics' targets also pay for the divergence from the logged actions.
    value_penalty: bool = False
    # Steps of the dual critic, which estimates the divergence, in each update.
    steps: Several = 3
    # The weight of the dual critic's slope along the action, beyond 1.
    gradient_penalty: NonNegative = 5.0
    optimiser: OptimiserConfig = OptimiserConfig(1e-4)


class UnregularisedBRAC(SAC):
    """BRAC without its divergence: SAC whose entropy bonus is the actor's alone."""

    entropy_in_target = False


class BRAC(UnregularisedBRAC):
    """The algorithm. To SAC's parameters it adds `dual`, a network that is sized like the actor."""

    def __init__(self, config: SoftConfig, brac: DivergenceConfig, action_size: int) -> None:
        super().__init__(config, action_size)
        self.brac = brac
        self.dual = Network(Critics(config.actor, config.precision))

    def init(self, state: TrainState, obs: Features, key: jax.Array) -> TrainState:
        dual_key, key = jax.random.split(key)
        dual = self.dual.init(dual_key, obs, jnp.zeros((len(obs.vector), self.action_size)))
        return super().init(state.add_params(self.brac.optimiser, dual=dual), obs, key)

    def divergence(self, dual: Params, batch: Transitions, action: jax.Array) -> jax.Array:
        """1 + log g(s, `action`) - g(s, a), [B], whose mean bounds KL(pi || logged) from below."""
        of_policy = jax.nn.softplus(self.dual(dual, batch.obs, action)[0])
        of_logged = jax.nn.softplus(self.dual(dual, batch.obs, batch.action)[0])
        return 1 + jnp.log(of_policy + 1e-8) - of_logged

    def dual_loss(
        self, dual: Params, batch: Transitions, action: jax.Array, mix: jax.Array
    ) -> jax.Array:
        """Minus that bound, plus a penalty on the slope at `mix`, [B, 1], of the way to the log."""
        between = action + mix * (batch.action - action)
        slope = jax.grad(lambda x: self.dual(dual, batch.obs, x).sum())(between)
        excess = jnp.maximum(optax.safe_norm(slope, 1e-8, axis=-1) - 1, 0)
        losses = self.brac.gradient_penalty * excess**2 - self.divergence(dual, batch, action)
        return masked_mean(losses, batch.weight)

    def update_critic(
        self, state: TrainState, batch: Transitions, next_value: jax.Array, key: jax.Array
    ) -> CriticUpdated:
        """Steps the dual critic several times, and then the critics."""
        action_key, mix_key = jax.random.split(key)
        noise = jax.random.normal(action_key, batch.action.shape)
        action = jnp.tanh(self.distribution(state.params["actor"], batch.obs).sample(noise))

        def step(state: TrainState, mix: jax.Array) -> tuple[TrainState, jax.Array]:
            dual = state.params["dual"]
            loss, grads = jax.value_and_grad(self.dual_loss)(dual, batch, action, mix)
            return state.apply_gradients(self.brac.optimiser, dual=grads), loss

        mixes = jax.random.uniform(mix_key, (self.brac.steps, len(action), 1))
        state, losses = state.scan(step, mixes)
        divergence = self.divergence(state.params["dual"], batch, action)
        if self.brac.value_penalty:
            next_value -= self.brac.weight * divergence
        state, metrics, obs_grads = super().update_critic(state, batch, next_value, key)
        more = {"loss/dual": losses[-1], "actor/divergence": masked_mean(divergence, batch.weight)}
        return state, metrics | more, obs_grads

    def action_value(self, state: TrainState, batch: Transitions, action: jax.Array) -> jax.Array:
        """Q(s, a) less the weighted divergence: [B]."""
        divergence = self.divergence(state.params["dual"], batch, action)
        return super().action_value(state, batch, action) - self.brac.weight * divergence


@dataclasses.dataclass(frozen=True)
class OfflineMetaConfig(SoftConfig, AgentConfig):
    """The settings of offline meta-RL: those of the authors' code, with the encoder delayed."""

    # The offline learner. `unregularised` is BRAC with no divergence. Discrete actions need `dqn`.
    learner: Literal["unregularised", "brac", "sac", "cql", "iql", "dqn"] = "unregularised"
    # Tasks in a batch, drawn with replacement. Each gives `schedule.batch_size` steps.
    tasks: Batch = 16
    # The probability of a random action while DQN gathers a context.
    exploration: Annotated[Fraction, Needs("learner", one_of=("dqn",))] = 0.3
    # Without a context, explores each episode as if in a random training task. Otherwise, and
    # always when it does not explore, it acts under one fixed random embedding.
    samples_tasks: bool = True
    encoder: TaskEncoderConfig = TaskEncoderConfig()
    actor: ActorConfig = ActorConfig(period=1)
    critic: CriticConfig = CriticConfig(target_period=1)
    entropy: EntropyConfig = EntropyConfig(1.0, optimiser=OptimiserConfig(0.0))
    brac: Annotated[DivergenceConfig, Needs("learner", one_of=("brac",))] = DivergenceConfig()
    cql: Annotated[ConservatismConfig, Needs("learner", one_of=("cql",))] = ConservatismConfig()
    iql: Annotated[ExpectileConfig, Needs("learner", one_of=("iql",))] = ExpectileConfig()
    relabel: Annotated[RelabelConfig, Needs("relabel.share")] = RelabelConfig()

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = ("meta/*",)
    keeps_dataset = adapts = True
    acting_keys = ("agent.precision", "agent.encoder.episodes", "agent.encoder.noisy_acting")

    @property
    def counts_tasks(self) -> bool:
        """Whether a network has an input or an output for each training task."""
        return self.encoder.objective == "classifier" or self.relabel.share > 0

    def check(self) -> None:
        """Refuses a share of relabelled contexts that rounds to none."""
        if self.relabel.share and (self.tasks < 2 or not round(self.relabel.share * self.tasks)):
            raise UserError("agent.relabel.share would relabel no context; raise it or agent.tasks")

    def build(self, spec: Spec) -> "OfflineMeta":
        if spec.images:
            raise UserError("offline meta-RL reads no images; set env.observation=state")
        if spec.action.choices and self.learner != "dqn":
            raise UserError("this environment's actions are discrete; set agent.learner=dqn")
        return OfflineMeta(self, spec)

    def build_learner(self, spec: Spec) -> ActorCritic:
        """The algorithm that `learner` names."""
        size = spec.action.size
        builders: dict[str, Callable[[], ActorCritic]] = {
            "unregularised": lambda: UnregularisedBRAC(self, size),
            "brac": lambda: BRAC(self, self.brac, size),
            "sac": lambda: SAC(self, size),
            "cql": lambda: CQL(self, self.cql, size),
            "iql": lambda: IQL(self, self.iql, size),
            "dqn": lambda: dqn.DQN(self, spec, self.exploration),
        }
        return builders[self.learner]()

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {"schedule.batch_length": "this agent learns from steps and whole episodes"}
        if self.learner == "dqn":
            return keys | dqn.UNUSED_KEYS | {"agent.entropy": "DQN has no entropy bonus"}
        if not self.entropy.optimiser.learning_rate:
            own = settings.flatten(self.entropy.optimiser).keys() - {"learning_rate"}
            for key in ("target", "max_temperature", *(f"optimiser.{name}" for name in own)):
                keys[f"agent.entropy.{key}"] = "agent.entropy.optimiser.learning_rate is 0"
        return keys | (iql.UNUSED_KEYS if self.learner == "iql" else {})

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        names = ("kind", "objective")
        encoder = {f"agent.encoder.{name}": getattr(self.encoder, name) for name in names}
        return network_settings(self) | {"encoder": encoder}


class OfflineMeta(Agent):
    """The agent. Its learner reads each state with its task's embedding, and cannot train that."""

    def __init__(self, config: OfflineMetaConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self._inputs = Preprocessor(spec)
        self.encoder = TaskEncoder(config.encoder, self._inputs.vector_size, config.precision)
        self.relabeller = Relabeller(config.relabel, config.encoder.classes, config.precision)
        self.learner = config.build_learner(spec)
        self.context_episodes = config.encoder.episodes
        self._deciding = "critic" if config.learner == "dqn" else "actor"

    def init(self, key: jax.Array) -> TrainState:
        keys = jax.random.split(key, 3)
        context = self._context(blank(layout(self.spec), 1, 1, 2))
        fixed = jax.random.uniform(keys[0], (self.config.encoder.size,), minval=-1)
        state = TrainState.create().with_entries(findings={"fixed_embedding": fixed})
        if self.config.samples_tasks:
            known = jnp.tile(fixed, (self.config.tasks, 1))
            state = state.with_entries(findings={"task_embeddings": known})
        state = self.encoder.init(state, context, keys[1])
        if self.config.relabel.share:
            state = self.relabeller.init(state, context, jax.random.fold_in(keys[1], 1))
        return self.learner.init(state, _joined(self._inputs.example(), fixed[None]), keys[2])

    def phases(self, budget: Budget) -> list[Phase]:
        """The encoder's pretraining, if it has any, and then `updates`."""
        encoder = self.config.encoder
        steps = budget.schedule.batch_size
        if budget.steps:
            raise UserError("offline meta-RL collects nothing, so steps must be 0")
        is_classifier = encoder.objective == "classifier"
        fits = budget.tasks == encoder.classes if is_classifier else budget.tasks <= encoder.classes
        if self.config.counts_tasks and budget.tasks and not fits:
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
        pretraining = encoder.pretraining if encoder.schedule == "pretrained" else 0
        return [
            Phase("encoder", [pretrain], pretraining, evaluates=False, provides="encoder"),
            Phase("offline", [Job(UPDATE, update, draw(steps, contexts))], budget.updates),
        ]

    def pretrain(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        """One step of the encoder alone."""
        state, context, metrics = self._training_context(state, _paired(batch), _tasks(batch))
        noise = self.encoder.noise(context, key)
        state, more = self.encoder.fit(state, context, _tasks(batch), noise)
        return state, metrics | more

    def update(
        self, state: TrainState, batch: Rows, key: jax.Array, steps: int = 0, contexts: int = 1
    ) -> Updated:
        """`batch`, [B, 2N, ...], holds pairs of rows: `steps` for the learner, then `contexts`."""
        config = self.config.encoder
        encoder_key, learner_key = jax.random.split(key)
        pairs = _paired(batch)
        episodes = pairs.map(lambda x: x[:, steps:])
        state, context, metrics = self._training_context(state, episodes, _tasks(batch))
        fresh = jax.tree.map(lambda x: jnp.stack(jnp.split(x, contexts, 1)), context)
        inputs = fresh, self.encoder.noise(fresh, encoder_key)

        def fit(state: TrainState, inputs: PyTree) -> Updated:
            return self.encoder.fit(state, inputs[0], _tasks(batch), inputs[1])

        if contexts > 1:
            state, _ = state.scan(fit, jax.tree.map(lambda x: x[:-1], inputs))
        last = jax.tree.map(lambda x: x[-1], inputs)
        embedding = self.encoder.embed(state.params["encoder"], *last)
        if config.schedule != "pretrained":
            is_due = config.schedule != "delayed" or state.updates % config.period == 0
            state, more = state.when(is_due, lambda state: fit(state, last))
            metrics |= more

        if self.config.samples_tasks:
            state = state.with_entries(findings={"task_embeddings": embedding})
        own = self._inputs.transitions(pairs.map(lambda x: jax.lax.collapse(x[:, :steps], 0, 2)))
        embedding = embedding.repeat(steps, 0)
        next_obs = _joined(own.next_obs, embedding)
        own = own._replace(obs=_joined(own.obs, embedding), next_obs=next_obs)
        state, more, _ = self.learner.update(state, own, next_obs, learner_key)
        return state.count_update(), metrics | more

    def policy(self, state: TrainState) -> PyTree:
        return state.select("encoder", self._deciding), state.findings

    def initial_carry(self, count: int) -> PyTree:
        """Which of the `task_embeddings` each episode has drawn, [count], or -1 at its start."""
        return jnp.full(count, -1) if self.config.samples_tasks else ()

    def embed(self, policy: PyTree, steps: Rows, key: jax.Array) -> jax.Array:
        context = self._context(steps)
        noise = self.encoder.noise(context, key if self.config.encoder.noisy_acting else None)
        return self.encoder.embed(policy[0]["encoder"], context, noise)

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        return {"rewards": lambda: world_models.predicted_rewards(evaluation)}

    def act(
        self, policy: PyTree, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        params, findings = policy
        obs = self._inputs.raw_features(observation, ())
        embedding = observation.get(EMBEDDING, jnp.tile(findings["fixed_embedding"], (len(key), 1)))
        if explore and self.config.samples_tasks and EMBEDDING not in observation:
            known = findings["task_embeddings"]
            task_key, key = jax.vmap(jax.random.split, out_axes=1)(key)
            drawn = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(known)))(task_key)
            carry = jnp.where(carry < 0, drawn, carry)
            embedding = known[carry]
        action = self.learner.decide(params[self._deciding], _joined(obs, embedding), key, explore)
        if self.config.encoder.objective != "reconstruction":
            return action, carry, {}
        reward = self.encoder.predict_reward(params["encoder"], embedding, obs.vector, action)
        return action, carry, {"predicted_reward": reward}

    def _training_context(
        self, state: TrainState, pairs: Rows, task: jax.Array
    ) -> tuple[TrainState, Context, Metrics]:
        """The context of steps, [B, T, 2, ...]. With relabelling, its model learns from them."""
        context = self._context(pairs)
        if not self.config.relabel.share:
            return state, context, {}
        state, metrics = self.relabeller.fit(state, context, task)
        # A policy that samples tasks gathers each episode of a context in another way.
        sources = self.context_episodes if self.config.samples_tasks else 1
        error = metrics["loss/reward_model"]
        return state, self.relabeller.relabel(state, context, task, error, sources), metrics

    def _context(self, pairs: Rows) -> Context:
        """The context of steps, [B, T, 2, ...]."""
        chex.assert_shape(pairs.reward, (None, None, 2))
        x = jax.vmap(self._inputs.transitions)(pairs)
        reward = x.reward[..., None]
        is_terminal = x.is_terminal[..., None]
        return Context(x.obs.vector, x.action, reward, x.next_obs.vector, is_terminal, x.weight > 0)


def _paired(batch: Rows) -> Rows:
    """The steps, [B, N, 2, ...], of rows that come in pairs, [B, 2N, ...]."""
    return batch.map(lambda x: x.reshape(len(x), -1, 2, *x.shape[2:]))


def _tasks(batch: Rows) -> jax.Array:
    return batch.extras[TASK][:, 0].astype(int)


def _joined(obs: Features, embeddings: jax.Array) -> Features:
    return obs._replace(vector=jnp.concatenate([obs.vector, embeddings], -1))
