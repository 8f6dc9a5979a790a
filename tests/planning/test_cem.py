import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm.planning import cem

PAPER = cem.CEMConfig(horizon=4, candidates=300, elites=30)
IMPROVED = dataclasses.replace(PAPER, kept_elites=5, warm_start=True, noise_colour=1.0)
TARGET = jnp.array([[0.5, -0.2], [-0.7, 0.1], [0.0, 3.0], [0.3, -0.9]])
KEY, ZEROS = jax.random.key(0), jnp.zeros((4, 2))


def approach(config, target, key=KEY, previous=ZEROS, space=cem.Continuous()):  # noqa: B008
    def objective(candidates, _):
        return -((candidates - target) ** 2).sum((1, 2))

    return cem.plan(objective, space, previous, key, config)


class TestOptimum(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_the_known_optimum_is_found_within_the_bounds(self):
        for config in (PAPER, IMPROVED):
            plan = self.variant(functools.partial(approach, config))(TARGET)
            np.testing.assert_allclose(plan, TARGET.clip(-1, 1), atol=0.03)
            assert abs(plan).max() <= 1


def test_a_batch_plans_as_each_would_alone():
    targets, keys = jnp.stack([TARGET, -TARGET, TARGET / 2]), jax.random.split(KEY, 3)
    alone = jax.jit(functools.partial(approach, dataclasses.replace(IMPROVED, iterations=2)))
    together = jax.vmap(alone)(targets, keys)
    np.testing.assert_allclose(together, [*map(alone, targets, keys)], atol=1e-6)


def test_the_search_gives_the_mean_after_the_last_refit_and_every_round_draws_afresh():
    rounds = []

    def objective(candidates, key):
        rounds.append((np.asarray(candidates), tuple(jax.random.key_data(key).tolist())))
        return candidates.sum((1, 2))

    config = cem.CEMConfig(horizon=4, iterations=2, candidates=20, elites=5, kept_elites=2)
    with jax.disable_jit():
        plan, _ = cem.search(objective, cem.Continuous(), ZEROS, KEY, config)
    first, last = (x[np.argsort(-x.sum((1, 2)))] for x, _ in rounds)
    np.testing.assert_allclose(plan, last[:5].mean(0), atol=1e-6)
    np.testing.assert_array_equal(rounds[1][0][:2], first[:2])
    assert rounds[0][1] != rounds[1][1]


@pytest.mark.parametrize(("scale", "share"), [(1.0, 0.317), (2.0, 0.617)])
def test_the_noise_scale_sets_how_many_first_actions_lie_on_a_bound(scale, share):
    rounds = []

    def objective(candidates, _):
        rounds.append(np.asarray(candidates))
        return candidates.sum((1, 2))

    config = cem.CEMConfig(horizon=4, iterations=1, candidates=2000, noise_scale=scale)
    cem.search(objective, cem.Continuous(), ZEROS, KEY, config, cem.python_scan)
    assert np.mean(abs(rounds[0]) == 1) == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize("penalty", [jnp.inf, jnp.nan, 1e6])
def test_a_plan_is_never_the_forbidden_mean_of_allowed_ones(penalty):
    def objective(candidates, _):
        first = abs(candidates[:, 0, 0])
        return -jnp.where(first < 0.5, penalty, first)

    config = cem.CEMConfig(horizon=4, iterations=3, candidates=200, elites=20)
    plan = functools.partial(cem.plan, objective, cem.Continuous(), ZEROS, config=config)
    firsts = abs(jax.vmap(plan)(jax.random.split(KEY, 10))[:, 0, 0])
    assert firsts.min() >= 0.5 and firsts.max() < 0.55


def test_there_is_no_plan_if_all_are_forbidden():
    config = cem.CEMConfig(horizon=4, iterations=2, candidates=8, elites=2)
    plan = cem.plan(lambda *_: jnp.full(8, -jnp.inf), cem.Continuous(), ZEROS, KEY, config)
    assert jnp.isnan(plan).all()


def test_only_a_warm_start_reads_the_previous_plan():
    target = TARGET.clip(-1, 1).at[-1].set(0)
    previous = jnp.roll(target, 1, 0)
    warm = cem.CEMConfig(4, iterations=1, candidates=4, elites=1, kept_elites=1, warm_start=True)
    cold = dataclasses.replace(warm, warm_start=False)
    np.testing.assert_array_equal(approach(warm, target, previous=previous), target)
    np.testing.assert_array_equal(approach(cold, target, previous=previous), approach(cold, target))


def test_discrete_plans_are_one_hot_and_optimal():
    target = jnp.array([[1, 0, 0, 0, 1], [0, 1, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1.0]])
    plan = approach(IMPROVED, target, previous=jnp.zeros((4, 5)), space=cem.Categorical((2, 3)))
    np.testing.assert_array_equal(plan, target)


def test_discrete_samples_follow_their_probabilities():
    samples = cem.Categorical((3,)).sample(
        jnp.array([[1.0, 3, 6]]), jax.random.normal(KEY, (20_000, 1, 3))
    )
    np.testing.assert_allclose(samples.mean(0)[0], [0.1, 0.3, 0.6], atol=0.01)


def test_a_candidate_that_scores_nan_is_never_an_elite():
    def objective(candidates, _):
        return jnp.where(candidates[:, 0, 0] < 0, jnp.nan, -abs(candidates[:, 0, 0] - 0.5))

    assert cem.plan(objective, cem.Continuous(), ZEROS, KEY, PAPER)[0, 0] == pytest.approx(
        0.5, abs=0.01
    )


def test_noise_has_unit_variance_and_more_colour_means_more_correlation():
    correlations = []
    for colour in (0, 1, 2):
        noise = np.asarray(cem.coloured_noise(KEY, (20_000, 12, 1), colour))[..., 0]
        np.testing.assert_allclose(noise.std(0), 1, atol=0.03)
        correlations.append((noise[:, 1:] * noise[:, :-1]).mean())
    # The lag-one autocorrelation is the spectrum's cosine transform.
    k = np.arange(24)
    power = 1 / np.maximum(np.minimum(k, 24 - k), 1)
    expected = [
        np.average(np.cos(2 * np.pi * k / 24), weights=power**colour) for colour in (0, 1, 2)
    ]
    np.testing.assert_allclose(correlations, expected, atol=0.02)
