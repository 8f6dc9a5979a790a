import contextlib
import sys
from unittest import mock

import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.simulators import Atari, Crafter


def test_atari_has_its_own_actions_random_starts_and_repeats_under_a_seed():
    pytest.importorskip("ale_py", reason="needs the atari extra")
    options = {"max_num_frames_per_episode": 100}
    config = EnvConfig("atari/pong", action_repeat=4, options=options)
    with contextlib.closing(Environment(config)) as env:
        assert env.spec().action.size == 6 and env.spec().images[0].shape == (64, 64, 3)

        def episode(seed):
            steps = [env.reset(seed)]
            while not steps[-1].is_last:
                steps.append(env.step(np.eye(6)[2]))
            assert not steps[-1].is_terminal
            return np.stack([step.observation["image"] for step in steps])

        np.testing.assert_array_equal(episode(0), episode(0))
        assert len(episode(0)) != len(episode(1)), "no-ops use up some of the frames"
    with pytest.raises(UserError, match="did you mean 'atari/breakout'"):
        Environment(EnvConfig("atari/Breakout"))


def test_an_atari_frame_is_the_brighter_of_the_last_two():
    pytest.importorskip("ale_py", reason="needs the atari extra")
    with contextlib.closing(Atari(EnvConfig("atari/asteroids"))) as game:
        game.reset(0)
        for _ in range(50):
            game.step(0)
        first, second = game._screens
        assert (first != second).any()
        assert game.render(64).mean() == pytest.approx(np.maximum(first, second).mean(), rel=0.1)


def test_closing_atari_lets_go_of_the_console():
    pytest.importorskip("ale_py", reason="needs the atari extra")
    game = Atari(EnvConfig("atari/pong"))
    console = game._env.ale
    references = sys.getrefcount(console)
    game.close()
    game.close()
    assert sys.getrefcount(console) == references - 1


@pytest.mark.slow
def test_crafter_ends_by_time_without_a_terminal_and_lists_its_achievements():
    pytest.importorskip("crafter", reason="needs the crafter extra")
    env = Environment(EnvConfig("crafter/reward", options={"length": 2, "area": (16, 16)}))
    first = env.reset(1).observation["image"]
    steps = [env.step(np.eye(17)[0]) for _ in range(2)]
    assert [(x.is_last, x.is_terminal) for x in steps] == [(False, False), (True, False)]
    assert len(steps[0].infos[0]) == 22 and first.shape == (64, 64, 3)
    np.testing.assert_array_equal(env.reset(1).observation["image"], first)


def test_crafter_picks_its_creatures_in_the_order_of_their_places():
    crafter = pytest.importorskip("crafter", reason="needs the crafter extra")
    with mock.patch.object(crafter.Env, "_balance_chunk") as balance:
        game = Crafter(EnvConfig("crafter/reward"))._env
    game._balance_chunk(None, {mock.Mock(pos=np.array([x % 3, x])) for x in range(9)})
    assert [x.pos[1] for x in balance.call_args.args[1]] == [0, 3, 6, 1, 4, 7, 2, 5, 8]
