"""One environment as agents see it: decisions in, checked arrays out."""

import contextlib
import copy
import dataclasses
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import gymnasium
import numpy as np

from jaxwm.envs import simulators
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.goals import GoalJudge, GoalSteps, Verdicts, is_goal_environment
from jaxwm.envs.rendering import advice_for
from jaxwm.envs.simulators import GymSimulator, make_simulator
from jaxwm.envs.spaces import mask_entry, read_spec
from jaxwm.envs.spec import ACTION_MASK, CLEAN_IMAGE, Observation, Spec
from jaxwm.errors import UserError, summarise

# Matched by name, so that no simulator has to be imported to recognise its errors.
_PHYSICS_ERRORS = {"PhysicsError", "FatalError", "MujocoException"}
_LARGEST = 1e37
# The names in `info` that Meta-World, Gymnasium-Robotics, robot-learning and Adroit use.
SUCCESS_KEYS = frozenset(("success", "is_success", "episode_success", "goal_achieved"))
FINAL_SUCCESS = "final_success"


class Step(NamedTuple):
    """What came of a reset or a decision."""

    observation: Observation
    reward: float = 0.0
    simulator_steps: int = 0
    is_last: bool = False
    is_terminal: bool = False
    infos: tuple[dict[str, float], ...] = ()  # The finite numbers in each simulator step's info.
    targets: Mapping[str, np.ndarray] | None = None  # `env.info_targets`, of the last of them.


@dataclasses.dataclass(frozen=True)
class PhysicsFailure:
    """Stands in for a `Step` when the simulation became unstable. The episode is over."""

    message: str

    @classmethod
    def of_jax(cls, name: str) -> Self:
        """The failure of the named JAX environment, which can raise no error of its own."""
        return cls(
            f"{name} gave an observation or a reward that is not finite, or outside its space"
        )


class Environment:
    """A simulator with action repeat, one render per decision, and checks on all it returns."""

    def __init__(self, config: EnvConfig, index: int = 0, video_size: int | None = None) -> None:
        self._config = config
        self._name = f"environment {index} ({config.name})"
        self._steps = 0
        self._observation: Observation = {}
        size = config.image_size
        render_size = max(size if config.renders_observations else 0, video_size or 0) or None
        with self._named("setup"):
            self._simulator = make_simulator(config, render_size)
            space = self._simulator.observation_space
            if config.renders_observations:
                space = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8)
            if config.distraction.paired:
                space = gymnasium.spaces.Dict({"image": space, CLEAN_IMAGE: space})
            spec = read_spec(space, self._simulator.action_space, config.action_limit, config)
            # What a held action earns on its way is not stored, and so cannot be judged again.
            judges = config.action_repeat == 1 and is_goal_environment(self._simulator, spec)
            self._spec = self._with_own_mask(dataclasses.replace(spec, judges_goals=judges))
            if self._spec.mask and config.action_repeat > 1:
                raise UserError("a held action could become masked, so env.action_repeat must be 1")
        self._step_limit = self.compiled().step_limit if self.is_jax() else config.step_limit
        # Those that were taken for images unasked.
        is_guessed = config.images is None and not config.renders_observations
        self._guessed_images = self._spec.images if is_guessed else ()
        if self.is_jax() and any(x.kind != "vector" for x in self._spec.stored):
            self.reset(0)  # Its compiled resets can only count a misfit, and this one names it.
        if config.task_vector:
            self.set_task(config.task_vector)

    def spec(self) -> Spec:
        """The description of its observations and actions."""
        return self._spec

    def time_limit(self) -> int:
        """The simulator steps after which it ends an episode by itself, or 0 if it does not say."""
        limit: Any = getattr(self._simulator, "time_limit", None)
        is_number = isinstance(limit, int | float | np.integer)
        return math.ceil(limit) if is_number and 0 < limit < 10**18 else 0

    def is_jax(self) -> bool:
        """Whether it is written in JAX, so that a compiled loop can step it."""
        return hasattr(self._simulator, "compiled")

    def compiled(self) -> Any:
        """The `JaxEnvironment` of one that is written in JAX."""
        return cast(Any, self._simulator).compiled

    def twin(self) -> Self:
        """Another copy of one that is written in JAX. Nothing is built again."""
        twin = copy.copy(self)
        twin._simulator = cast(Any, self._simulator).twin()
        return twin

    def refuse_unsteady_wrapper(self, _: None) -> None:
        """Refuses a wrapper that does not start alike, although the environment inside it does."""
        with self._named("setup"):
            if isinstance(self._simulator, GymSimulator) and not self._config.stateful_wrappers:
                simulators.refuse_unsteady_wrappers(self._simulator.env)

    def draw_tasks(self, request: tuple[int, int, int]) -> np.ndarray:
        """A family's vectors, [training + held out, D], for a seed and those two counts."""
        seed, *counts = request
        with self._named("draw_tasks"):
            tasks = np.array(self._of_family("draw_tasks")(np.random.default_rng(seed), *counts))
            if tasks.ndim != 2 or len(tasks) != sum(counts) or not np.isfinite(tasks).all():
                raise UserError(f"expected {sum(counts)} vectors of finite numbers, got {tasks}")
            return tasks.astype(float)

    def set_task(self, vector: Sequence[float]) -> None:
        """Chooses a family's task for the episodes from now on."""
        size = self.draw_tasks((0, 1, 0)).size if self._config.family == "meta" else len(vector)
        with self._named("set_task"):
            if len(vector) != size:
                raise UserError(f"a task has {size} numbers, and this one has {len(vector)}")
            self._of_family("set_task")(np.array(vector, float))

    def reset(self, seed: int) -> Step | PhysicsFailure:
        """Starts an episode."""
        self._steps = 0
        return self._guarded("reset", lambda: Step(self._observe(self._simulator.reset(seed))))

    def step(self, action: np.ndarray) -> Step | PhysicsFailure:
        """Holds an agent's action, [size], for the action repeat or until the episode ends."""
        return self._guarded("step", lambda: self._repeat(action))

    def attribute(self, name: str) -> Any:
        """What a Gymnasium environment has under this name, or None."""
        return self._simulator.method(name) if isinstance(self._simulator, GymSimulator) else None

    def collector_action(self, rng: np.random.Generator) -> np.ndarray | None:
        """That of its method `scripted_action`, which is None in the end, or else a random one."""
        spec, script = self._spec.action, self.attribute("scripted_action")
        if not script:
            return spec.sample(rng)
        if (action := script(rng)) is None:
            return None
        values = np.ravel(action)
        if spec.choices:
            return spec.choices.one_hot(values - spec.choices.starts)
        return spec.scale(values).clip(-1, 1).astype(np.float32)

    def scripted_episode(self, request: tuple[int, int]) -> list[tuple[Step, np.ndarray | None]]:
        """For a seed and the most simulator steps: its collector's steps, each with its action."""
        seed, most = request
        rng = np.random.default_rng([seed, 1])  # The environment's own has the bare seed.
        with self._named("scripted_action"):
            if not self.attribute("scripted_action"):
                raise UserError("it lacks this method, so it cannot collect scripted data")
        steps: list[tuple[Step, np.ndarray | None]] = []
        step, action = self.reset(seed), None
        while isinstance(step, Step):
            steps.append((step, action))
            with self._named("scripted_action"):
                if (
                    step.is_last
                    or self._steps >= most
                    or (action := self.collector_action(rng)) is None
                ):
                    break
            step = self.step(action)
        return steps

    def judge_goals(self, steps: GoalSteps) -> Verdicts:
        """For hindsight: the rewards and endings of steps, had they had other goals."""
        try:
            return GoalJudge(cast(GymSimulator, self._simulator), self._spec)(steps)
        except Exception as error:
            raise UserError(
                f"{self._error('compute_reward', error)}. Hindsight calls it with an empty info; "
                "replay.hindsight=0 does without"
            ) from error

    def render(self, size: int) -> np.ndarray:
        """Draws the scene as uint8 [size, size, 3], at most `video_size` wide."""
        with self._named("render"):
            return np.array(self._simulator.render(size))

    def close(self) -> None:
        """Releases the simulator and its renderer."""
        with self._named("close"):
            self._simulator.close()

    def _with_own_mask(self, spec: Spec) -> Spec:
        """`spec` with the mask that a Gymnasium environment gives beside its observation."""
        simulator = self._simulator
        may_have_one = self._config.action_mask and spec.action.choices and not spec.mask
        if not (may_have_one and isinstance(simulator, GymSimulator)):
            return spec
        try:
            simulator.reset(seed=0)  # No space describes `info`.
        except Exception:
            return spec  # The first episode's reset will report it.
        mask = simulator.action_mask()
        if mask is None:
            return spec
        return dataclasses.replace(spec, mask=mask_entry(np.shape(mask), spec.action))

    def _of_family(self, name: str) -> Callable:
        if isinstance(self._simulator, GymSimulator) and (method := self._simulator.method(name)):
            return method
        raise UserError("it lacks this method, and so is no family of tasks like meta/grid")

    def _repeat(self, action: np.ndarray) -> Step:
        if not self._spec.allows(self._observation, action):
            raise UserError(f"the action {self._spec.action.decode(action)} is masked")
        total = 0.0
        infos = []
        for _ in range(self._config.action_repeat):
            self._steps += 1
            command = self._spec.action.decode(action)
            observation, reward, terminated, truncated, info = self._simulator.step(command)
            infos.append(_numbers(info))
            total += checked_reward(reward)
            is_last = terminated or truncated or self._steps == self._step_limit
            if is_last:
                break
        targets = {key: _target(info, key, x) for key, x in self._config.info_targets.items()}
        outcome = total, len(infos), is_last, terminated
        return Step(self._observe(observation, is_last), *outcome, (*infos,), targets)

    def _observe(self, observation: object, is_last: bool = False) -> Observation:
        if self._config.renders_observations:
            observation = self._simulator.render(self._config.image_size)
        if self._config.distraction.paired:
            twin = getattr(self._simulator, "twin", None)  # Without distractions there is none.
            clean = twin.render(self._config.image_size) if twin else observation
            observation = {"image": observation, CLEAN_IMAGE: clean}
        spec = self._spec
        encoded = {x.key: x.encode(observation) for x in (*spec.entries, *spec.privileged)}
        for entry in self._guessed_images:
            entry.require_bytes(observation)
        if spec.mask:
            source = observation if spec.mask.path else cast(Any, self._simulator).action_mask()
            if source is None and is_last:  # No action follows, so a mask need not be given.
                source = np.ones(spec.mask.source_shape)
            encoded[ACTION_MASK] = spec.mask.encode(source)
        self._observation = encoded
        return encoded

    def _guarded(self, call: str, function: Callable[[], Step]) -> Step | PhysicsFailure:
        try:
            return function()
        except (Exception, SystemExit) as error:
            if _PHYSICS_ERRORS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
                raise self._error(call, error) from error
            return PhysicsFailure(f"{self._name}, {call}: {summarise(error)}")

    @contextlib.contextmanager
    def _named(self, call: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._error(call, error) from error

    def _error(self, call: str, error: BaseException) -> UserError:
        place = f"step {self._steps}" if call == "step" else call
        cause = error if isinstance(error, UserError) else summarise(error)
        is_for_frames = call == "render" or self._config.renders_observations
        advice = advice_for(error, is_for_frames) if isinstance(error, Exception) else ""
        return UserError(f"{self._name}, {place}: {cause}{advice}")


def _numbers(info: object) -> dict[str, float]:
    numbers = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        # An array of NumPy, PyTorch or JAX.
        is_one = hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1
        number = value.item() if is_one else value
        if isinstance(number, int | float) and abs(number) <= _LARGEST:
            numbers[str(key)] = float(number)
    return numbers


def _target(info: object, key: str, size: int) -> np.ndarray:
    if not isinstance(info, Mapping) or key not in info:
        offered = list(info) if isinstance(info, Mapping) else []
        raise UserError(f"env.info_targets has {key!r}, but the step's info has only {offered}")
    value = np.asarray(info[key])
    if (
        value.dtype.kind not in "biuf"
        or value.size != size
        or not (np.abs(value * 1.0) <= _LARGEST).all()
    ):
        raise UserError(
            f"info {key!r}: expected {size} finite numbers, got {reprlib.repr(info[key])}"
        )
    return value.astype(np.float32).ravel()


def checked_reward(reward: object) -> float:
    """A reward as one finite number, however it is wrapped."""
    value = np.asarray(reward)
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise UserError(f"reward: expected one number, got {reprlib.repr(reward)}")
    number = float(value.item())
    if not abs(number) <= _LARGEST:
        raise UserError(f"reward: expected a finite float32 number, got {number}")
    return number
