"""TD-MPC2's update, its planner and its model for `jaxwm.load_model`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import (
    Agent,
    Arrays,
    Decided,
    Evaluation,
    Loss,
    Outcome,
    Predictor,
    Report,
    continuous_size,
    count_of,
)
from jaxwm.agents.parts import world_models
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.agents.tdmpc2.config import TDMPC2Settings
from jaxwm.agents.tdmpc2.model import LatentModel
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.backend import control_flow
from jaxwm.backend.control_flow import unrolled_scan
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn import observation
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.heads import Features
from jaxwm.nn.losses import lambda_returns, masked_mean
from jaxwm.planning import mppi

# TD-M(PC)^2's term has weight 1 for an action of this length, and starts at this scale of Q.
_FULL_WEIGHT_ACTION = 61
_FOLLOWING_SCALE = 2.0
# The noise on a target's action is cut off at this many deviations.
_NOISE_LIMIT = 1.5


@dataclasses.dataclass(frozen=True)
class TDMPC2Config(TDMPC2Settings):
    """The settings of TD-MPC2. The defaults are the paper's."""

    def build(self, spec: Spec) -> "TDMPC2":
        return TDMPC2(self, spec)


class Sequences(NamedTuple):
    """B sequences of T steps, whose first observation is in `start`."""

    start: Features  # [B, ...], raw.
    next_latent: jax.Array  # [B, T, L], encoded without a gradient.
    rows: Rows  # [B, T, ...]. A step is valid if the sequence is still in its first episode.
    is_valid: jax.Array  # [B], false for padding.


class UpdateNoise(NamedTuple):
    """All that is random in an update, apart from crops. A `keep` is None without dropout."""

    target_pair: jax.Array  # [2].
    target_action: jax.Array  # [B, T, A].
    model_keep: jax.Array | None  # [K, B, T, hidden].
    prior_pair: jax.Array  # [2].
    prior_action: jax.Array  # [B, T + 1, A].
    prior_keep: jax.Array | None  # [2, B, T + 1, hidden].


class Carry(NamedTuple):
    """What an environment's last decision leaves for the next."""

    history: PyTree  # The frame stack.
    plan: jax.Array  # [H, A], the planner's last mean.


class TDMPC2(Agent):
    """TD-MPC2. `findings["prior"]` is the running scale by which the prior divides Q."""

    reward_metrics = ("critic/target",)

    def __init__(self, config: TDMPC2Config, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self.action_size = continuous_size(spec, "TD-MPC2")
        self.inputs = Preprocessor(spec, config.view.frames)
        self.model = LatentModel(config.model, self.action_size, config.precision)
        self.reward_limit = self.model.bins.largest_reward(config.discount)
        if config.prior.follow_planner:
            self.stored_extras = dict.fromkeys(("plan_mean", "plan_std"), (self.action_size,))

    def init(self, key: jax.Array) -> TrainState:
        params = self.model.init(key, self._viewed(self.inputs.example(), None))
        prior = params.pop("prior")
        state = TrainState.create().add_params(self.config.optimiser, **params).add_targets("q")
        state = state.add_params(self.config.prior.optimiser, prior=prior)
        return state.with_entries(findings={"prior": jnp.ones(())})

    def policy(self, state: TrainState) -> PyTree:
        return state.params if self.config.plans else state.select("encoder", "prior")

    def phases(self, budget: Budget) -> list[Phase]:
        """`updates` on a dataset, then `steps` online, from windows of the replay."""
        schedule = budget.schedule
        if schedule.batch_length < 2:
            raise UserError("schedule.batch_length must be at least 2, to hold a step")
        frames, hindsight = self.inputs.frames, budget.hindsight * self.spec.judges_goals
        length = frames - 1 + schedule.batch_length
        draw = Draw("windows", schedule.batch_size, length, hindsight=hindsight, goal_from=frames)
        draw = dataclasses.replace(draw, recency=self.config.recency)
        return budget.off_policy_phases(self.update, draw, burst=self.config.first_updates)

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        crop_key, noise_key = jax.random.split(key)
        sequences = self.sequences(state.params["encoder"], batch, crop_key)
        noise = self.update_noise(noise_key, *sequences.rows.reward.shape)
        state, latents, metrics = self.update_model(state, sequences, noise)
        state, more = self.update_prior(state, latents, sequences, noise)
        return state.update_target("q", self.config.target_rate).count_update(), metrics | more

    def sequences(self, encoder: Params, batch: Rows, key: jax.Array) -> Sequences:
        """Reads `batch`, [B, frames + T, ...]. Each frame stack gets a crop of its own."""
        frames = self.inputs.frames
        rows = batch.map(lambda x: x[:, frames - 1 :])
        size, length = rows.reward.shape
        cameras = (batch.observation[entry.key] for entry in self.spec.images)
        stacks = tuple(observation.stack_each(x, batch.is_first, frames) for x in cameras)
        raw = Features(self.inputs.vector(rows.observation, batch_rank=2), stacks)
        start_key, later_key = jax.random.split(key)
        start = self._viewed(jax.tree.map(lambda x: x[:, 0], raw), start_key)
        later = jax.tree.map(lambda x: x[:, 1:].reshape(size * (length - 1), *x.shape[2:]), raw)
        next_latent = self.model.encode(encoder, self._viewed(later, later_key))

        steps = rows._replace(observation={}).map(lambda x: x[:, 1:])
        steps = steps._replace(valid=steps.valid & (jnp.cumsum(steps.is_first, 1) == 0))
        return Sequences(start, next_latent.reshape(size, length - 1, -1), steps, rows.valid[:, 0])

    def td_target(self, state: TrainState, sequences: Sequences, noise: UpdateNoise) -> jax.Array:
        """y = r + discount (1 - terminal) min over a pair of target Q(z', prior(z')): [B, T].

        With a trace, the next step's y takes that share of Q's place, within the episode.
        """
        latent, rows = sequences.next_latent, sequences.rows
        action = self._prior_action(state.params, latent, noise.target_action)
        if spread := self.config.target_noise:
            action = (action + spread * noise.target_action.clip(-_NOISE_LIMIT, _NOISE_LIMIT)).clip(
                -1, 1
            )
        value = self.model.pair_values(state.targets["q"], noise.target_pair, latent, action).min(0)
        discount = self.config.discount * ~rows.is_terminal
        if not self.config.trace:
            return rows.reward + discount * value
        goes_on = jnp.roll(rows.valid, -1, 1)
        return lambda_returns(rows.reward.T, discount.T, value.T, self.config.trace * goes_on.T).T

    def model_loss(
        self, params: Params, sequences: Sequences, target: jax.Array, keep: jax.Array | None
    ) -> tuple[jax.Array, tuple[jax.Array, Arrays]]:
        """The weighted sum of the losses, the latents, [B, T + 1, L], and each loss as a metric."""
        model, rows = self.model, sequences.rows
        chex.assert_equal_shape([target, rows.reward])

        def step(latent: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
            latent = model.step(params["dynamics"], latent, action)
            return latent, latent

        first = model.encode(params["encoder"], sequences.start)
        predicted = unrolled_scan(step, first, rows.action.swapaxes(0, 1))[1].swapaxes(0, 1)
        latents = jnp.concatenate([first[:, None], predicted], 1)
        reward_logits = model.logits(params["reward"], latents[:, :-1], rows.action)

        squared_error = jnp.mean((predicted - sequences.next_latent) ** 2, -1)
        reward_error = model.bins.cross_entropy(reward_logits, rows.reward)
        losses = {
            "consistency": self._decayed_mean(squared_error, rows.valid & ~rows.is_unseen),
            "reward": self._decayed_mean(reward_error, rows.valid),
            "value": self._value_loss(params["q"], latents[:, :-1], rows, target, keep),
        }
        if self.config.model.termination:
            logit = model.termination_logit(params["termination"], predicted)
            error = optax.sigmoid_binary_cross_entropy(logit, rows.is_terminal)
            losses["termination"] = masked_mean(error, rows.valid)

        losses = {name: getattr(self.config.loss, name) * x for name, x in losses.items()}
        losses["model"] = jnp.stack(list(losses.values())).sum()
        return losses["model"], (latents, {f"loss/{name}": x for name, x in losses.items()})

    def _value_loss(
        self,
        members: Params,
        latents: jax.Array,
        rows: Rows,
        target: jax.Array,
        keep: jax.Array | None,
    ) -> jax.Array:
        """The Q functions' mean cross-entropy at `latents`, [B, T, L], for `target`, [B, T]."""

        def loss(shared: PyTree, member: Params, keep: jax.Array | None) -> jax.Array:
            latents, action, target, valid = shared
            logits = self.model.logits(member, latents, action, keep)
            return self._decayed_mean(self.model.bins.cross_entropy(logits, target), valid)

        shared = latents, rows.action, target, rows.valid.astype(jnp.float32)
        return control_flow.sum_members(loss, shared, members, keep) / self.model.sizes.q_count

    def update_model(
        self, state: TrainState, sequences: Sequences, noise: UpdateNoise
    ) -> tuple[TrainState, jax.Array, Arrays]:
        """Steps all but the prior. Also returns the latents from before the step, and metrics."""
        params = {name: x for name, x in state.params.items() if name != "prior"}
        target = self.td_target(state, sequences, noise)
        gradient = jax.grad(self.model_loss, has_aux=True)
        grads, (latents, metrics) = gradient(params, sequences, target, noise.model_keep)
        metrics["model/gradient_norm"] = optax.tree.norm(grads)
        metrics["critic/target"] = masked_mean(target, sequences.rows.valid)

        state = state.apply_gradients(self.config.optimiser, **grads)
        # Shortening the encoder's step lowers its rate, and leaves one norm to clip.
        stepped, share = state.params["encoder"], self.config.encoder_rate
        encoder = optax.incremental_update(stepped, params["encoder"], share)
        return state.with_entries(params={"encoder": encoder}), latents, metrics

    def prior_loss(
        self,
        prior: Params,
        state: TrainState,
        latents: jax.Array,
        sequences: Sequences,
        noise: UpdateNoise,
    ) -> Loss:
        """-(Q / scale + weight * entropy) at `latents`, [B, T + 1, L], and the new scale."""
        config = self.config.prior
        policy = self.model.prior(prior, latents)
        action = jnp.tanh(policy.sample(noise.prior_action))
        pair = state.params["q"], noise.prior_pair
        value = self.model.pair_values(*pair, latents, action, noise.prior_keep).mean(0)

        first_values = jnp.where(sequences.is_valid, stop_gradient(value[:, 0]), jnp.nan)
        low, high = jnp.nanpercentile(first_values, jnp.array([5.0, 95.0]))
        scale = state.findings["prior"]
        scale += config.scale_rate * (jnp.maximum(high - low, 1) - scale)

        # As published, only the Gaussian's part is multiplied by the action's length.
        surprise = jnp.log(policy.std) - jax.scipy.stats.norm.logpdf(noise.prior_action)
        entropy = jnp.sum(self.action_size * surprise + jnp.log(1 - action**2 + 1e-6), -1)
        is_state = jnp.concatenate([sequences.is_valid[:, None], sequences.rows.valid], 1)
        loss = -self._decayed_mean(value / scale + config.entropy * entropy, is_state)
        if config.saturation_penalty:
            squares = jnp.mean(policy.mean**2, -1)
            loss += config.saturation_penalty * masked_mean(squares, is_state)
        if config.follow_planner:
            distance = self._distance_from_planner(action[:, :-1], sequences.rows)
            loss += config.follow_planner * (scale > _FOLLOWING_SCALE) * distance / scale
        metrics = {"prior/scale": scale, "prior/entropy": masked_mean(entropy, is_state)}
        return loss, metrics | {"loss/prior": loss}

    def update_prior(
        self, state: TrainState, latents: jax.Array, sequences: Sequences, noise: UpdateNoise
    ) -> Updated:
        """Steps the prior and its running scale, through the Q functions as they now are."""
        steps = noise.prior_action.shape[1] - 1
        sequences = sequences._replace(rows=sequences.rows.map(lambda x: x[:, :steps]))
        latents = latents[:, : steps + 1]
        gradient = jax.grad(self.prior_loss, has_aux=True)
        grads, metrics = gradient(state.params["prior"], state, latents, sequences, noise)
        state = state.apply_gradients(self.config.prior.optimiser, prior=grads)
        return state.with_entries(findings={"prior": metrics["prior/scale"]}), metrics

    def update_noise(self, key: jax.Array, size: int, steps: int) -> UpdateNoise:
        """The noise for `size` sequences. Padding at their end changes none of the others'."""
        keys = jax.random.split(key, 6)
        rate, sizes = self.config.model.dropout, self.model.sizes
        of_prior = min(self.config.prior.steps or steps, steps) + 1

        def keep(key: jax.Array, members: int, length: int) -> jax.Array | None:
            if not rate:
                return None
            uniform = observation.dither(key, (size, members, length, sizes.hidden)).swapaxes(0, 1)
            return (uniform >= rate) / (1 - rate)

        return UpdateNoise(
            target_pair=self.model.draw_pair(keys[0]),
            target_action=jax.random.normal(keys[1], (size, steps, self.action_size)),
            model_keep=keep(keys[2], sizes.q_count, steps),
            prior_pair=self.model.draw_pair(keys[3]),
            prior_action=jax.random.normal(keys[4], (size, of_prior, self.action_size)),
            prior_keep=keep(keys[5], 2, of_prior),
        )

    def _distance_from_planner(self, action: jax.Array, rows: Rows) -> jax.Array:
        """TD-M(PC)^2's weighted negative log-likelihood of `action`, [B, T, A]."""
        std = rows.extras["plan_std"]
        was_planned = std[..., 0] > 0  # Random steps and datasets have no plan.
        planner = Gaussian(rows.extras["plan_mean"], jnp.where(std > 0, std, 1))
        distance = self._decayed_mean(-planner.log_probability(action), rows.valid & was_planned)
        return distance * self.action_size**2 / _FULL_WEIGHT_ACTION

    def _decayed_mean(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        """The mean of `values`, [B, T], in which each step counts less than the one before."""
        by_step = jax.vmap(masked_mean, 1)(values, mask)
        return jnp.mean(by_step * self.config.loss.decay ** jnp.arange(len(by_step)))

    def _viewed(self, raw: Features, key: jax.Array | None) -> Features:
        """Crops raw features, [N, ...]: at random with a key, or else at the centre."""
        maps = []
        for index, stack in enumerate(raw.maps):
            own = None if key is None else jax.random.fold_in(key, index)
            maps.append(self.config.view.window(stack, own))
        return Features(raw.vector, tuple(maps))

    def _prior_action(self, params: Params, latent: jax.Array, noise: Array) -> jax.Array:
        """The prior's action for `noise`, [..., A], in a `latent` that broadcasts to [..., L]."""
        mean, std = self.model.prior(params["prior"], latent)
        return jnp.tanh(mean + std * noise)

    def initial_carry(self, count: int) -> Carry:
        plan = jnp.zeros((count, self.config.planner.horizon, self.action_size))
        return Carry(self.inputs.initial_history(count), plan)

    def perceive(self, params: Params, history: PyTree, observation: Arrays) -> PyTree:
        """The latents, [N, L], of `observation`, [N, ...], and the next frame stack."""
        raw, history = self.inputs.observe(history, observation)
        return self.model.encode(params["encoder"], self._viewed(raw, None)), history

    def act(
        self, policy: PyTree, carry: Carry, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        latent, history = self.perceive(policy, carry.history, observation)
        config, std = self.config, self.config.exploration

        def decide(latent: jax.Array, previous: jax.Array, key: jax.Array) -> Decided:
            plan_key, explore_key = jax.random.split(key)
            noise = explore * jax.random.normal(explore_key, (self.action_size,))
            if not config.plans:
                own, added = (noise, 0) if std is None else (0, std * noise)
                return (self._prior_action(policy, latent, own) + added).clip(-1, 1), previous, {}
            plan = self.plan(policy, latent, previous, *self.plan_noise(plan_key))
            chosen = plan.mean if config.refines_prior else plan.actions
            action = jnp.clip(chosen[0] + (plan.std[0] if std is None else std) * noise, -1, 1)
            extras = {"predicted_reward": self.model.reward(policy["reward"], latent, action)}
            if self.stored_extras:
                extras |= {"plan_mean": plan.mean[0], "plan_std": plan.std[0]}
            return action, plan.mean, extras

        action, plan, extras = jax.vmap(decide)(latent, carry.plan, key)
        return action, Carry(history, plan), extras

    def plan_noise(self, key: jax.Array) -> tuple[jax.Array, mppi.Noise]:
        """The noise of the prior's proposals, [H, P, A], and that of the search."""
        planner, size = self.config.planner, self.action_size
        rounds = planner.rounds(size)
        proposal_key, pair_key, action_key, search_key = jax.random.split(key, 4)
        pairs = jax.vmap(self.model.draw_pair)(jax.random.split(pair_key, rounds))
        last_actions = jax.random.normal(action_key, (rounds, planner.candidates, size))
        proposals = jax.random.normal(proposal_key, (planner.horizon, planner.proposals, size))
        return proposals, mppi.draw_noise(search_key, (pairs, last_actions), size, planner)

    def plan(
        self,
        params: Params,
        latent: jax.Array,
        previous: jax.Array,
        proposal_noise: jax.Array,
        noise: mppi.Noise,
    ) -> mppi.Plan:
        """Searches from one latent, [L], and the `previous` mean, [H, A]."""

        def follow_prior(carry: PyTree, noise: jax.Array) -> tuple[PyTree, jax.Array]:
            latent = self.model.step(params["dynamics"], *carry)
            action = self._prior_action(params, latent, noise)
            return (latent, action), action

        def objective(candidates: jax.Array, noise: PyTree) -> jax.Array:
            return self.score(params, latent, candidates, *noise)

        first = self._prior_action(params, latent, proposal_noise[0])
        start = jnp.broadcast_to(latent, (len(first), *latent.shape)), first
        _, later = unrolled_scan(follow_prior, start, proposal_noise[1:])
        proposals = jnp.concatenate([first[None], later]).swapaxes(0, 1)
        guess = proposals.mean(0) if self.config.refines_prior else mppi.moved_on(previous)
        return mppi.search(objective, proposals, guess, noise, self.config.planner)

    def score(
        self,
        params: Params,
        latent: jax.Array,
        candidates: jax.Array,
        pair: jax.Array,
        noise: jax.Array,
    ) -> jax.Array:
        """The return, [J], of `candidates`, [J, H, A], then of the prior with `noise`, [J, A]."""
        model = self.model

        def step(carry: PyTree, action: jax.Array) -> tuple[PyTree, None]:
            latent, total, weight = carry
            total += weight * model.reward(params["reward"], latent, action)
            latent = model.step(params["dynamics"], latent, action)
            weight *= self.config.discount
            if self.config.model.termination:
                weight *= model.termination_logit(params["termination"], latent) <= 0
            return (latent, total, weight), None

        # The first step is taken apart, since there all candidates share one latent.
        count = len(candidates)
        carry, _ = step((latent, jnp.zeros(count), jnp.ones(count)), candidates[:, 0])
        (last, total, weight), _ = unrolled_scan(step, carry, candidates[:, 1:].swapaxes(0, 1))
        action = self._prior_action(params, last, noise)
        return total + weight * model.pair_values(params["q"], pair, last, action).mean(0)

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        return {"rewards": lambda: world_models.predicted_rewards(evaluation)}

    def predictor(self) -> Predictor:
        return TDMPC2Predictor(self.model, self.inputs, self.perceive)


# From weights, a frame stack and an observation, to a latent and the next frame stack.
Perceive = Callable[[Params, PyTree, Arrays], PyTree]


class TDMPC2Predictor(Predictor):
    """TD-MPC2's model, which is deterministic. A latent comes with the last real frames."""

    lacks_observations = "TD-MPC2 has no decoder"
    predicts_features = True

    def __init__(self, model: LatentModel, inputs: Preprocessor, perceive: Perceive) -> None:
        self._model = model
        self._inputs = inputs
        self._perceive = perceive

    def weights(self, state: TrainState) -> Params:
        return state.subset("encoder", "dynamics", "reward", "termination").params

    def observe(
        self, weights: Params, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> PyTree:
        empty = self._inputs.initial_history(count_of(observation))
        return self._perceive(weights, empty if latent is None else latent[1], observation)

    def step(self, weights: Params, latent: PyTree, action: jax.Array, key: PyTree) -> Outcome:
        model = self._model
        now, history = latent
        then = model.step(weights["dynamics"], now, action)
        continues = jnp.ones(len(action))
        if model.config.termination:
            continues = jax.nn.sigmoid(-model.termination_logit(weights["termination"], then))
        return Outcome((then, history), model.reward(weights["reward"], now, action), continues)

    def features(self, latent: PyTree) -> jax.Array:
        return latent[0]
