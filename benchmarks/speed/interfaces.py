"""Times what users call, on a small and a large input, beside a peer or a floor.

    python -m benchmarks.speed.interfaces [PATTERN ...] [--python PEER] [--repeats 3]

PEER is an interpreter that has `stable-baselines3`. Without one, its column stays empty. Each size
of each case has a process of its own, whose peak memory is reported. It needs an idle machine, and
replaces its rows of `benchmarks/results/interfaces.csv`.
"""

import argparse
import csv
import fnmatch
import functools
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import jaxwm
from benchmarks.speed import datasets
from benchmarks.speed.timing import Call, seconds

# A child process starts with its parent's peak memory, so this module imports nothing large.
TABLE = Path(__file__).parents[1] / "results/interfaces.csv"
TASK = "Pendulum-v1"
BRIEF = {
    "env.name": f"gym/{TASK}",
    "env.observation": "state",
    "steps": 400,
    "schedule.random_steps": 200,
    "schedule.every": 200,
    "schedule.updates": 1,
    "evaluation.episodes": 1,
    "report.episodes": 0,
    "report.page": False,
    "report.diagnose": False,
}
AGENTS = (
    "planet", "tdmpc2", "dreamer", "plan2explore", "core", "mbpo", "ptgood", "offline_meta", "sac",
    "td3", "dqn", "ppo", "cql", "iql", "bc", "dac", "gail", "lewm",
)  # fmt: skip
COLUMNS = "case", "size", "seconds", "beside", "its_seconds", "ratio", "peak_mib"
_SB3 = "import numpy, timeit, stable_baselines3 as sb3"
_FIRST_UPDATE = """
import os, sys, jaxwm
from jaxwm.training.learner import MetricAccumulator
MetricAccumulator.add = lambda *_: os._exit(0)
config = jaxwm.load_config(sys.argv[1])
jaxwm.train(config.preset({"dataset.collect": config.dataset.collect and "random"}), sys.argv[2])
sys.exit("The run has ended without an update.")
"""

Timer = Callable[[], float]  # It returns the seconds of one call.


class Bench(NamedTuple):
    """What a case is given."""

    shared: Path  # For runs and compiled programs that several cases use.
    scratch: Path
    peer: str | None
    peaks: list[int]  # Bytes, of the commands that it has timed.

    def run(self, preset: str) -> Path:
        """A brief run of a `cpu` variant."""
        if not (folder := self.shared / preset).exists():
            self.command(*_train(preset, BRIEF), "--workdir", folder)()
            self.peaks.clear()
        return folder

    def command(self, *arguments: object, cache: Path | None = None) -> Timer:
        """Times a Python process of ours, and notes its memory."""

        def timer() -> float:
            variables = os.environ | {"XDG_CACHE_HOME": str(cache or self.shared)}
            with tempfile.TemporaryFile("w+") as log:
                start = time.perf_counter()
                listed = [sys.executable, *map(str, arguments)]
                process = subprocess.Popen(listed, env=variables, stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    log.seek(0)
                    raise RuntimeError(log.read())
            self.peaks.append(1024 * usage.ru_maxrss)
            return time.perf_counter() - start

        return timer


Sides = tuple[Timer, Timer | None]


class Case(NamedTuple):
    """Our timer and the other side's, for a size."""

    make: Callable[[Bench, Any], Sides]
    sizes: tuple[Any, ...]
    beside: str
    is_slow: bool = False  # It is timed once, with no call to warm up.


def _train(preset: str, settings: dict[str, Any]) -> list[str]:
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    return ["-m", "jaxwm", "train", f"--config={preset}:cpu", *flags]


def _repeated(call: Call) -> Timer:
    """The mean of as many calls as take a fifth of a second, after one that compiles."""
    call()

    def timer() -> float:
        count, total = timeit.Timer(call).autorange()
        return total / count

    return timer


def _python(code: str, python: str = sys.executable) -> Timer:
    return lambda: seconds(lambda: subprocess.run([python, "-c", code], check=True))


def act(bench: Bench, count: int) -> Sides:
    """SAC's policy on `count` observations. Both sides have two hidden layers of 256."""
    policy, shape = jaxwm.load_policy(bench.run("sac")), (count, 3) if count > 1 else (3,)
    observations = np.random.default_rng(0).random(shape, np.float32)
    state = policy.initial_state(list(range(count)) if count > 1 else 0)
    code = f"""{_SB3}
model, x = sb3.SAC("MlpPolicy", "{TASK}", device="cpu"), numpy.random.rand(*{shape}).astype("f")
timer = timeit.Timer(lambda: model.predict(x, deterministic=True))
timer.autorange()
count, total = timer.autorange()
print(total / count)"""

    def peer() -> float:
        return float(subprocess.check_output([str(bench.peer), "-c", code]).split()[-1])

    return _repeated(lambda: policy.act(observations, state)), peer if bench.peer else None


def load(bench: Bench, preset: str) -> Sides:
    """From a new process to a stored policy's first action."""
    ours = f"import jaxwm; x = jaxwm.load_policy({str(bench.run(preset))!r})"
    timer = bench.command("-c", f"{ours}; x.act([0, 0, 0], x.initial_state())")
    if not bench.peer:
        return timer, None
    path = str(bench.scratch / "sac.zip")
    _python(f"{_SB3}; sb3.SAC('MlpPolicy', '{TASK}').save({path!r})", bench.peer)()
    return timer, _python(f"{_SB3}; sb3.SAC.load({path!r}).predict(numpy.zeros(3))", bench.peer)


def _model(bench: Bench) -> tuple[Any, Any]:
    model = jaxwm.load_model(bench.run("planet"))
    return model, model.observe(np.zeros(3))


def _rollouts(model: Any, latent: Any, count: int, length: int) -> Call:
    """The compiled rollouts and their decoding alone, with no checks or conversions."""
    from jaxwm.inference.planner import Problem, Search, Situation

    search = Search.create(model._rollouts, Problem(length, count, 1), True, False)
    situation = Situation(model._weights, latent._arrays, None, None, None)
    inputs = search, situation, np.zeros((count, length, 1), np.float32), False
    return lambda: model._try_out(*inputs).scores.block_until_ready()


def observe(bench: Bench, count: int) -> Sides:
    """One step of filtering in each of `count` episodes."""
    model, first = _model(bench)
    actions, observations = np.zeros((count, 1), np.float32), np.zeros((count, 3), np.float32)
    latent = model.imagine(first, actions[:, None]).latent
    inputs = model._weights, {"state": observations}, latent._arrays, actions, None
    floor = _repeated(lambda: model._observe(*inputs).belief.block_until_ready())
    return _repeated(lambda: model.observe(observations, latent, actions)), floor


def imagine(bench: Bench, size: tuple[int, int]) -> Sides:
    """Sequences by steps, with their observations."""
    model, latent = _model(bench)
    actions = np.zeros((*size, 1), np.float32)
    ours = _repeated(lambda: model.imagine(latent, actions).observations)
    return ours, _repeated(_rollouts(model, latent, *size))


def plan(bench: Bench, size: tuple[int, int]) -> Sides:
    """Candidates by rounds, over 10 steps, to a cost whose setpoint changes for every call."""
    import jax.numpy as jnp

    (model, latent), (candidates, rounds) = _model(bench), size
    rng, one_round = np.random.default_rng(0), _repeated(_rollouts(model, latent, candidates, 10))

    def call() -> None:
        setpoint = rng.random()

        def cost(observations: Any, actions: Any) -> Any:
            return jnp.sum((observations[:, 0] - setpoint) ** 2) + 0.01 * jnp.sum(actions**2)

        model.plan(latent, cost, 10, candidates=candidates, iterations=rounds)

    return _repeated(call), lambda: rounds * one_round()


def as_env(bench: Bench, steps: int) -> Sides:
    """An episode of this many steps."""
    model, latent = _model(bench)
    env, one_step = model.as_env(gymnasium.make(TASK)), _repeated(_rollouts(model, latent, 1, 1))
    return _repeated(functools.partial(_play, env, steps)), lambda: steps * one_step()


def _play(env: gymnasium.Env, steps: int) -> None:
    env.reset(seed=0)
    for _ in range(steps):
        env.step(np.zeros(1, np.float32))


def evaluate(bench: Bench, episodes: int) -> Sides:
    """The command, for SAC."""
    ours = bench.command("-m", "jaxwm", "evaluate", bench.run("sac"), "--episodes", episodes)
    if not bench.peer:
        return ours, None
    path = str(bench.scratch / "sac.zip")
    _python(f"{_SB3}; sb3.SAC('MlpPolicy', '{TASK}').save({path!r})", bench.peer)()
    code = f"""{_SB3}
from stable_baselines3.common import env_util, evaluation
evaluation.evaluate_policy(sb3.SAC.load({path!r}), env_util.make_vec_env("{TASK}"), {episodes})"""
    return ours, _python(code, bench.peer)


def export(bench: Bench, preset: str) -> Sides:
    """The command."""
    out = bench.scratch / "export"
    timer = bench.command("-m", "jaxwm", "export", bench.run(preset), out)

    def ours() -> float:
        shutil.rmtree(out, ignore_errors=True)
        return timer()

    return ours, _python("import flax.linen, optax, orbax.checkpoint")


def plot(bench: Bench, runs: int) -> Sides:
    """The command, for seeds with 10,000 rows of metrics each."""
    config = json.loads((bench.run("sac") / "config.json").read_text()) | {"steps": 10_000}
    for seed in range(runs):
        (folder := bench.scratch / f"runs/seed{seed}").mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config | {"seed": seed}))
        with (folder / "metrics.jsonl").open("w") as file:
            for step in range(1, 10_001):
                row = dict.fromkeys(("env_steps", "updates", "seconds"), step)
                name = "train/return" if step % 100 else "eval/return"
                print(json.dumps(row | {name: step + seed}), file=file)
    out = bench.scratch / "curves.png"
    timer = bench.command("-m", "jaxwm", "plot", bench.scratch / "runs", "--out", out)

    def ours() -> float:
        for path in bench.scratch.glob("curves*"):
            path.unlink()
        return timer()

    return ours, _python("import matplotlib.figure")


def _write_apart(write: Callable[..., None], *arguments: object) -> None:
    """In a process of its own, so that writing does not count towards the peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write, *arguments).result()


def read(kind: str, bench: Bench, steps: int) -> Sides:
    """A dataset of this many steps."""
    _write_apart(datasets.write, kind, bench.scratch, steps)
    ours = functools.partial(seconds, lambda: datasets.read(kind, bench.scratch))
    return ours, functools.partial(seconds, lambda: datasets.read_raw(bench.scratch))


def read_frames(kind: str, bench: Bench, count: int) -> Sides:
    """A dataset of this many large frames, which are shrunk."""
    from benchmarks.speed import frames

    _write_apart(frames.write, kind, bench.scratch, count)
    ours = functools.partial(seconds, lambda: frames.read(bench.scratch))
    return ours, functools.partial(seconds, lambda: frames.read_raw(bench.scratch))


def read_table(suffix: str, bench: Bench, rows: int) -> Sides:
    """A log of a timestamp and six numbers, as `jaxwm fit` reads it."""
    import duckdb

    from jaxwm.data.config import DatasetConfig
    from jaxwm.data.dataset import Dataset

    path = str(bench.scratch / f"log.{suffix}")
    numbers = ", ".join(f"round(100 * random(), 4) AS {name}" for name in "abcxyz")
    clock = "TIMESTAMP '2025-01-01' + to_seconds(i) AS time"
    duckdb.sql(f"COPY (SELECT {clock}, {numbers} FROM range({rows}) AS t(i)) TO '{path}'")

    def ours() -> None:
        dataset = Dataset(path, DatasetConfig(inputs=tuple("abc"), outputs=tuple("xyz")))
        list(dataset.blocks(dataset.own_spec()))

    table: Any = duckdb.sql(f"FROM '{path}'")
    return functools.partial(seconds, ours), functools.partial(seconds, table.fetchnumpy)


def control(bench: Bench, size: tuple[int, int]) -> Sides:
    """A controller's decision: candidates by rounds, over 10 steps, with a changing setpoint."""
    (model, latent), (candidates, rounds) = _model(bench), size
    rng, one_round = np.random.default_rng(0), _repeated(_rollouts(model, latent, candidates, 10))
    controller = model.controller(
        lambda seen, _, goal: ((seen[:, 0] - goal) ** 2).sum(),
        10,
        candidates=candidates,
        iterations=rounds,
    )
    state = controller.initial_state()
    ours = _repeated(lambda: controller.act(np.zeros(3), state, setpoint=rng.random()))
    return ours, lambda: (rounds + 1) * one_round()


def resume(bench: Bench, steps: int) -> Sides:
    """Opens a finished run whose replay holds this many steps of noise, with 17 readings each."""
    datasets.write("npz", bench.scratch, steps)
    settings = BRIEF | {
        "env.name": "gym/HalfCheetah-v5",
        "dataset.path": bench.scratch / "data.npz",
    }
    settings |= {"replay.capacity": 2 * steps, "evaluation.max_steps": 1}
    timer = bench.command(*_train("sac", settings), "--workdir", bench.scratch / "run")
    timer()
    bench.peaks.clear()
    return timer, _python("import flax.linen, gymnasium, mujoco, optax, orbax.checkpoint")


def start(preset: str, bench: Bench, cache: str) -> Sides:
    """From a new process to the end of a `cpu` variant's first update. Datasets are random."""
    arguments = "-c", _FIRST_UPDATE, f"{preset}:cpu", bench.scratch / "run"
    own = bench.shared / f"start-{preset}"  # The empty one fills it.
    if cache == "filled" and not own.exists():
        raise RuntimeError("the start with an empty cache must come first")
    return bench.command(*arguments, cache=own), None


_COMPILED = "its compiled call"
CASES = {
    "act": Case(act, (1, 1024, 10_240), "Stable-Baselines3"),
    "load": Case(load, ("sac", "planet"), "Stable-Baselines3's SAC"),
    "observe": Case(observe, (1, 1024, 10_240), _COMPILED),
    "imagine": Case(imagine, ((1, 10), (1000, 50), (10_000, 50)), _COMPILED),
    "plan": Case(plan, ((64, 3), (500, 8), (5000, 8)), "its rollouts"),
    "control": Case(control, ((128, 4), (1280, 4)), "its rollouts"),
    "as_env": Case(as_env, (100, 1000), _COMPILED),
    "evaluate": Case(evaluate, (10, 100), "Stable-Baselines3"),
    "export": Case(export, ("sac", "planet"), "its imports"),
    "plot": Case(plot, (3, 30), "its imports"),
    "resume": Case(resume, (100_000, 1_000_000), "its imports"),
    **{
        f"read_{kind}": Case(
            functools.partial(read, kind),
            (10_000, 100_000) if kind in ("json", "pickle") else (100_000, 1_000_000),
            "its raw arrays",
        )
        for kind in datasets.WRITERS
    },
    **{
        f"read_{kind}": Case(functools.partial(read_frames, kind), (1000, 10_000), "decompressing")
        for kind in ("stable_worldmodel", "ogbench", "lerobot")
    },
    **{
        f"read_{suffix}": Case(
            functools.partial(read_table, suffix), (100_000, 1_000_000), "DuckDB"
        )
        for suffix in ("csv", "parquet")
    },
    **{
        f"start_{name}": Case(functools.partial(start, name), ("empty", "filled"), "", is_slow=True)
        for name in AGENTS
    },
}


def measure(name: str, size: Any, shared: Path, peer: str | None, repeats: int) -> list[object]:
    """A row of the table. The sides take turns, and the ratio is the median of ours over theirs."""
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(shared, Path(scratch), peer, [])
        ours, other = case.make(bench, size)
        warming = [] if case.is_slow else [ours()]
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Ours alone.
        turns = [(ours(), other() if other else np.nan) for _ in range(repeats if warming else 1)]
    own, its = np.array(turns).T
    own, its, ratio = (f"{statistics.median(x):.3g}" for x in (own, its, own / its))
    beside = [case.beside, its, ratio] if other else [""] * 3
    label = " x ".join(map(str, size)) if isinstance(size, tuple) else str(size)
    return [name, label, own, *beside, round(max(bench.peaks or [peak]) / 2**20)]


def main() -> None:
    """Runs the cases that match a pattern, or all."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help=", ".join(CASES))
    parser.add_argument("--python", type=os.path.abspath, help="has stable-baselines3")
    parser.add_argument("--repeats", type=int, default=3, help="timed turns, after one to warm up")
    options = parser.parse_args()
    if unknown := [x for x in options.patterns if not fnmatch.filter(CASES, x)]:
        parser.error(f"no case matches {unknown[0]}; choose from {', '.join(CASES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    names = [x for x in CASES if any(fnmatch.fnmatch(x, y) for y in options.patterns or "*")]
    with TABLE.open() as file:
        table: dict[tuple, list] = {tuple(row[:2]): row for row in list(csv.reader(file))[1:]}
    os.environ["JAX_PLATFORMS"] = "cpu"
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as shared:
        for name, size in [(x, size) for x in names for size in CASES[x].sizes]:
            with ProcessPoolExecutor(1, context) as pool:
                arguments = name, size, Path(shared), options.python, options.repeats
                row = pool.submit(measure, *arguments).result()
            print(*row, sep="\t", flush=True)
            table[tuple(row[:2])] = row
            with TABLE.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([COLUMNS, *table.values()])


if __name__ == "__main__":
    main()
