"""The MuJoCo families of PEARL (Rakelly et al. 2019), on Gymnasium's current models."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import gymnasium
import mujoco
import numpy as np

from jaxwm.errors import UserError

# The old models of the hopper and the walker took steps twice as long as Gymnasium's.
_OLD_TIMESTEP = 0.004


class _Locomotion(gymnasium.Env, abc.ABC):
    """A family on a Gymnasium task's physics, with none of its observations, rewards or endings."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    base: str

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._env = cast(Any, gymnasium.make(self.base, render_mode=render_mode).unwrapped)
        self.model = self._env.model
        self.data = self._env.data
        self.action_space = self._env.action_space
        shape = self._observe().shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)

    def set_task(self, vector: np.ndarray) -> None:
        self._task = vector

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict]:
        self._env.reset(seed=seed)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        info = self._env.step(action)[-1]
        velocity = np.array([info["x_velocity"], info.get("y_velocity", 0)])
        reward = float(self._reward(velocity, np.sum(np.square(action, dtype=float))))
        return self._observe(), reward, self._has_fallen(), False, {"x_velocity_mean": velocity[0]}

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    @abc.abstractmethod
    def _observe(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        """The reward for a velocity over the ground, [2], and the sum of the action's squares."""

    def _has_fallen(self) -> bool:
        return False


class _Cheetah(_Locomotion):
    base = "HalfCheetah-v5"

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[1:], self.data.qvel, self.data.body("torso").xpos])


class CheetahVelocity(_Cheetah):
    """A cheetah whose task is a speed from 0 to 3."""

    def draw_tasks(self, rng: np.random.Generator, training: int, held_out: int) -> np.ndarray:
        return rng.uniform(0, 3, (training + held_out, 1))

    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        return -abs(velocity[0] - self._task[0]) - 0.05 * effort


class CheetahDirection(_Cheetah):
    """A cheetah whose task is a direction: 1 for forwards or -1 for backwards."""

    def draw_tasks(self, rng: np.random.Generator, training: int, held_out: int) -> np.ndarray:
        """Directions that alternate, so that even a few tasks hold both."""
        return (-1.0) ** np.arange(training + held_out)[:, None]

    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        return self._task[0] * velocity[0] - 0.05 * effort


class _Heading(_Locomotion):
    def draw_tasks(self, rng: np.random.Generator, training: int, held_out: int) -> np.ndarray:
        return rng.uniform(0, 2 * np.pi, (training + held_out, 1))

    def _progress(self, velocity: np.ndarray) -> float:
        return velocity @ [np.cos(self._task[0]), np.sin(self._task[0])]


class AntDirection(_Heading):
    """An ant whose task is the angle at which to walk."""

    base = "Ant-v5"

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[2:], self.data.qvel])

    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        return self._progress(velocity)


class HumanoidDirection(_Heading):
    """A humanoid whose task is the angle at which to move its centre of mass."""

    base = "Humanoid-v5"

    def _observe(self) -> np.ndarray:
        data = self.data
        parts = data.qpos[2:], data.qvel, data.cinert, data.cvel, data.qfrc_actuator, data.cfrc_ext
        return np.concatenate(parts, axis=None)

    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        impact = min(5e-7 * np.sum(self.data.cfrc_ext**2), 10)
        return 1.25 * self._progress(velocity) + 1 - 0.1 * effort - impact


class _Parameters(_Locomotion):
    """A family whose task holds the values of some of the model's arrays, end to end."""

    # Each array, and the base of the factors by which its entries vary.
    varied: ClassVar[Mapping[str, float]]

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.model.opt.timestep = _OLD_TIMESTEP
        self._arrays = [getattr(self.model, name) for name in self.varied]
        self._nominal = np.concatenate(self._arrays, axis=None)

    def draw_tasks(self, rng: np.random.Generator, training: int, held_out: int) -> np.ndarray:
        bases = np.repeat(list(self.varied.values()), [array.size for array in self._arrays])
        return self._nominal * bases ** rng.uniform(-3, 3, (training + held_out, len(bases)))

    def set_task(self, vector: np.ndarray) -> None:
        if vector.min() < 0:
            raise UserError(f"the task holds {', '.join(self.varied)}, which cannot be negative")
        ends = np.cumsum([array.size for array in self._arrays])
        for array, values in zip(self._arrays, np.split(vector, ends[:-1]), strict=True):
            array[:] = values.reshape(array.shape)
        mujoco.mj_setConst(self.model, self.data)  # The contact solver's scales follow the masses.

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.data.qpos, self.data.qvel])


class HopperParameters(_Parameters):
    """A hopper whose task is 41 values of mass, inertia, damping and friction."""

    base = "Hopper-v5"
    varied: ClassVar[Mapping[str, float]] = {
        "body_mass": 1.5, "body_inertia": 1.5, "dof_damping": 1.3, "geom_friction": 1.5,
    }  # fmt: skip

    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        return velocity[0] - 0.001 * effort


class WalkerParameters(_Parameters):
    """A walker whose task is 32 values of mass and friction. A fall ends the episode."""

    base = "Walker2d-v5"
    varied: ClassVar[Mapping[str, float]] = {"body_mass": 1.5, "geom_friction": 1.5}

    def _reward(self, velocity: np.ndarray, effort: float) -> float:
        return velocity[0] + 1 - 0.001 * effort

    def _has_fallen(self) -> bool:
        return bool(self.data.qpos[1] <= 0.5)
