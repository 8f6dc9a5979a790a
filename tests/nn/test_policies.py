"""The maths of the model-free agents, against values worked out by hand or by SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.backend.control_flow import map_rows
from jaxwm.nn import losses, observation
from jaxwm.nn.distributions import Categoricals, Gaussian
from jaxwm.nn.losses import masked_mean, standardised


def test_the_tanh_log_probability():
    action, log_probability = Gaussian(jnp.zeros(1), jnp.ones(1)).squashed_sample(jnp.ones(1))
    assert (action[0], log_probability) == pytest.approx((0.7616, -0.5514), abs=1e-4)


def test_the_squashed_density_integrates_to_one_and_survives_saturation():
    noise = jnp.linspace(-6, 6, 4001)[:, None]
    policy = Gaussian(jnp.full_like(noise, 0.3), jnp.full_like(noise, 0.5))
    action, log_probability = policy.squashed_sample(noise)
    assert integrate.trapezoid(np.exp(log_probability), action[:, 0]) == pytest.approx(1, abs=1e-3)
    _, far = Gaussian(jnp.array([50.0]), jnp.ones(1)).squashed_sample(jnp.zeros(1))
    assert far == pytest.approx(stats.norm.logpdf(0) + 100 - 2 * np.log(2))


def test_gaussian_and_categorical_densities_and_entropies_add_over_entries():
    gaussian, frozen = (
        Gaussian(jnp.array([1.0, 0]), jnp.array([2.0, 3])),
        stats.norm([1, 0], [2, 3]),
    )
    assert gaussian.log_probability(jnp.ones(2)) == pytest.approx(frozen.logpdf(1).sum())
    assert gaussian.entropy() == pytest.approx(frozen.entropy().sum())

    choices = Categoricals.from_logits(jnp.log(jnp.array([1.0, 3, 5, 2, 3])), (2, 3))
    assert choices.log_probability(jnp.array([0, 1, 0, 1, 0])) == pytest.approx(np.log(0.75 * 0.2))
    assert choices.entropy() == pytest.approx(stats.entropy([1, 3]) + stats.entropy([5, 2, 3]))
    assert choices.mode().tolist() == [0, 1, 1, 0, 0]
    samples = choices.sample(jax.random.gumbel(jax.random.key(0), (20_000, 5)))
    assert samples.mean(0) == pytest.approx([0.25, 0.75, 0.5, 0.2, 0.3], abs=0.01)


def advantages(reward, next_value, is_terminal, is_last, discount, smoothing):
    arrays = map(jnp.array, (reward, np.zeros(len(reward)), next_value, is_terminal, is_last))
    return losses.advantages(*arrays, discount, smoothing).tolist()


@pytest.mark.parametrize(("terminated", "expected"), [(False, [1.75, 3]), (True, [1.25, 1])])
def test_gae_bootstraps_at_a_time_limit_and_not_at_a_terminal(terminated, expected):
    assert advantages([1, 1], [0, 4], [False, terminated], [False, True], 0.5, 0.5) == expected


def test_returns_never_reach_into_the_next_episode():
    ends = [False, False, True] * 2
    found = advantages([1] * 6, [0, 0, 10] * 2, [False] * 5 + [True], ends, 0.5, 1)
    assert found == [3, 4, 6, 1.75, 1.5, 1]
    assert losses.running_returns(jnp.ones(6), jnp.array(ends), 0.5).tolist() == [1, 1.5, 1.75] * 2


def test_weighted_means_and_standardising_ignore_padding():
    values = jnp.array([1, 3, jnp.inf])
    assert masked_mean(values, jnp.array([0.25, 0.25, 0])) == 2
    assert masked_mean(values, jnp.array([1.0, 3, 0])) == 2.5
    assert masked_mean(values, jnp.zeros(3)) == 0
    assert standardised(values, jnp.array([1.0, 1, 0]))[:2].tolist() == [-1, 1]


def test_a_crop_is_a_window_at_any_offset_or_in_the_centre():
    frames = jnp.broadcast_to(jnp.arange(36).reshape(6, 6, 1), (500, 6, 6, 2))
    crops = np.asarray(observation.crop(frames, (4, 2), jax.random.key(0)))
    assert set(crops[:, 0, 0, 0]) == {6 * top + left for top in range(3) for left in range(5)}
    assert (crops - crops[:, :1, :1, :1] == np.asarray(frames[:, :4, :2])).all()
    assert observation.crop(frames, (4, 2), None)[0, 0, 0, 0] == 6 * 1 + 2


def test_a_frame_stack_repeats_the_first_frame_of_its_episode():
    frames = jnp.broadcast_to(jnp.arange(3).reshape(3, 1, 1, 1), (4, 3, 1, 1, 1))
    is_first = jnp.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 1]], bool)
    stacks = observation.stack_frames(frames, is_first)[:, 0, 0].tolist()
    assert stacks == [[0, 1, 2], [0, 1, 2], [1, 1, 2], [2, 2, 2]]


def test_mapping_rows_in_pieces_changes_nothing():
    assert map_rows(lambda x: 2 * x["a"], {"a": jnp.arange(7)}, 3).tolist() == [*range(0, 14, 2)]


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("linear", [8, 6, 0, 0]), ("halving", [8, 8, 4, 2]), ("cosine", [8, 6.828, 0, 0])],
)
def test_learning_rates(decay, expected):
    config = OptimiserConfig(8, decay=decay, decay_updates=4)
    assert [config.rate(done) for done in (0, 1, 4, 9)] == pytest.approx(expected, abs=1e-3)
