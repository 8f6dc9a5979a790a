"""Checks everything that can be checked, opens the run folder, and hands over to the loop."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxwm import files, machine, settings
from jaxwm.agents.base import phases
from jaxwm.data import rows
from jaxwm.data.formats import native
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Spec
from jaxwm.errors import Interrupted, UserError
from jaxwm.evaluation import evaluator
from jaxwm.evaluation.evaluator import Evaluator, evaluator_class, video_size
from jaxwm.evaluation.tasks import NoTask, tasks_of
from jaxwm.parallel import process
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.hosts import Hosts
from jaxwm.reporting import console, dashboards, metrics, page
from jaxwm.reporting.dashboards import WINDOW_SIZE
from jaxwm.runs import resuming, run_folder
from jaxwm.runs.checkpoints import Checkpoints, Saver
from jaxwm.runs.config import Config
from jaxwm.runs.status import Heartbeat
from jaxwm.training import dataset_maker, memory
from jaxwm.training.dataset_maker import TaskCollection
from jaxwm.training.forecast import start_forecast
from jaxwm.training.introduction import introduce
from jaxwm.training.loop import BY_CALLBACK, Callback, Loop, StopRequest, asks_to_stop
from jaxwm.training.prediction_reporter import HeldOut, PredictionReporter
from jaxwm.training.reporter import EpisodeReporter, NullReporter
from jaxwm.training.run import Run
from jaxwm.training.train_together import train_together

log = logging.getLogger(__name__)


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, callback: Callback | None = None
) -> Path:
    """Trains, or resumes the run in `workdir`, and returns the run folder.

    `callback(row)` gets each row of metrics, from the run's first. If it returns True, the run
    saves and `train` returns. If it raises an error or exits, the run saves first.

    After `jax.distributed.initialize`, every process must make this same call.

    Raises:
        UserError: for a mistake in the config, data or environment.
        RunError: if a save fails, learning diverges or a host is lost.
        Interrupted: after saving on SIGINT or SIGTERM.
    """
    if not (callback is None or callable(callback)):
        raise UserError(f"callback must be a function of a row, not {type(callback).__name__}")
    config = config.checked()
    folder = files.as_path(workdir) if workdir else run_folder.default_folder(config)
    with starting(config) as (devices, stop):
        try:
            train_on(devices, stop, config, folder, callback)
        except Interrupted as interruption:
            if interruption.signal != BY_CALLBACK:
                raise
    if stop.error:
        raise stop.error
    return folder


@contextlib.contextmanager
def starting(config: Config) -> Iterator[tuple[Devices, StopRequest]]:
    """Sets up what a process needs once, however many runs it trains."""
    console.show_messages()
    process.run_cpu_calls_in_place()
    with process.prepared(), contextlib.ExitStack() as stack:
        devices = Devices()
        if devices.is_cpu:
            machine.keep_freed_memory()
            stack.callback(machine.return_freed_memory)
        if not devices.hosts.is_leader:
            stack.enter_context(console.speaking_as(f"host {devices.hosts.index}", logging.WARNING))
        log.info("Devices: %s", devices.describe())
        devices.require(config.device)
        yield devices, stack.enter_context(StopRequest())


def train_on(
    devices: Devices,
    stop: StopRequest,
    config: Config,
    folder: Path,
    callback: Callback | None = None,
) -> None:
    """Trains one run, from its checks to its end."""
    hosts = devices.hosts
    checkpoints = Checkpoints(folder)
    with hosts.failing_together(), contextlib.ExitStack() as stack:
        if config.report.wandb_project and hosts.is_leader:
            dashboards.require_wandb()
        # A new folder is made only once every check has passed.
        lock = functools.cache(lambda: stack.enter_context(run_folder.locked(folder)))
        take_over = functools.cache(lambda: run_folder.take_over(folder))
        run_folder.require_reachable(folder)
        if hosts.is_leader and (folder / run_folder.CONFIG_FILE).exists():
            lock()
        config, stored_spec = resuming.settle(folder, config, devices)
        _require_agreement(hosts, config, checkpoints)
        pool = stack.enter_context(_training_pool(config, devices))
        config = config.knowing(pool.config)
        tasks = tasks_of(config)
        if isinstance(tasks, NoTask):
            if not config.dataset.path:
                raise UserError("env.name is none, so the run needs data: set dataset.path")
            pool.spec = stored_spec or tasks.own_spec()
            config = config if stored_spec else tasks.suited_config(pool.spec, devices.runs)
        if stored_spec:
            pool.spec.require_same(stored_spec, f"the run in {folder}")
        agent = config.build_agent(pool.spec)
        if not (config.env.exists or agent.predictor()):
            raise UserError("env.name is none, and only a world model can learn without one")
        config.require_effective(pool.spec)
        # Refusals must come before the run spends time on collecting a dataset.
        layout = rows.layout(pool.spec)
        memory.replay_capacity(config, phases(agent, config.budget()), layout, devices)

        heartbeat = Heartbeat(folder, config.steps or config.updates)
        stack.push(lambda _, error, __: heartbeat.end(error, config.to_json()))

        def claim_folder(step: int = 0) -> None:
            hosts.meet()
            if hosts.is_leader:
                lock()
                take_over()
                run_folder.describe_run(folder, config, pool.spec)
                checkpoints.remove_debris()
                heartbeat.start(step)
            hosts.meet()
            run_folder.require_shared(folder)

        dataset = config.dataset.path
        if config.dataset.collect and not dataset:
            dataset = _own_dataset(devices, stop, config, pool.spec, folder, claim_folder)
        imports = stack.enter_context(ThreadPoolExecutor(1, "imports"))
        importing = imports.submit(_import_for_later)
        run = Run(config, pool, devices, dataset, tasks)
        if checkpoints.all():
            run.resume(checkpoints)
        else:
            run.start()
        if not run.phases or not run.phases[-1].evaluates:
            raise UserError("the warm start brings all that this run would learn; raise steps")
        if hosts.gather(_is_stopped_by(callback, folder, run))[0] and not run.is_finished:
            log.info("The callback stops %s at a row that it already has.", folder)
            return
        if run.is_finished:
            budget = "steps" if config.steps else "updates"
            log.info("%s has finished at step %d. Raise %s to go on.", folder, run.step, budget)
            return
        evaluator = stack.enter_context(_evaluator(run)) if hosts.is_leader else None
        introduce(run, folder)
        forecast = start_forecast(run, stack.enter_context(ThreadPoolExecutor(1, "compiling")))
        importing.result()

        claim_folder(run.step)
        if hosts.is_leader:
            run.tasks.save(folder)
        run.collector.rebuild_episodes()
        reporter = NullReporter()
        if isinstance(evaluator, Evaluator):
            reporter = stack.enter_context(EpisodeReporter(folder, run, take_over(), evaluator))
        elif evaluator:
            reporter = stack.enter_context(PredictionReporter(folder, run, take_over(), evaluator))
        stop.callback = callback  # Only now, so that it sees no row of a behaviour policy's run.
        with Saver(checkpoints, hosts, config.keep_checkpoints) as saver:
            Loop(run, reporter, saver, stop, heartbeat, forecast).finish()
        reporter.conclude()
        heartbeat.diagnoses = [str(diagnosis) for diagnosis in reporter.diagnoses]
    if not run.learner.counters.done:
        log.warning("The run has ended without a single update.")
    seconds = console.duration(run.stopwatch.seconds)
    shown = folder / page.FILE_NAME if config.report.page else folder
    log.info("Finished in %s. See %s", seconds, shown)
    for diagnosis in heartbeat.diagnoses:
        log.warning("%s", diagnosis)


def _is_stopped_by(callback: Callback | None, folder: Path, run: Run) -> bool:
    """Shows the callback a resumed run's rows, so that it decides as it did before the break."""
    if not (callback and run.hosts.is_leader and run.metrics_size):
        return False
    return any(asks_to_stop(callback(dict(x))) for x in metrics.each_row(folder, run.metrics_size))


def _import_for_later() -> None:
    """Imports the slow libraries of saving and reporting, while compiling leaves Python idle."""
    for name in ("orbax.checkpoint", "matplotlib.figure"):
        importlib.import_module(name)


def _require_agreement(hosts: Hosts, config: Config, checkpoints: Checkpoints) -> None:
    """Refuses hosts that differ, which would wait for each other for ever."""
    own = settings.flatten(config) | {"the checkpoints": [x.path.name for x in checkpoints.all()]}
    first, *others = hosts.gather({key: repr(value) for key, value in own.items()})
    for index, other in enumerate(others, 1):
        if key := next((key for key in first if first[key] != other.get(key)), None):
            raise UserError(
                f"host 0 has {first[key]} for {key}, and host {index} has {other.get(key)}; all "
                "need the same command and one shared run folder"
            )


@contextlib.contextmanager
def _training_pool(config: Config, devices: Devices) -> Iterator[Pool]:
    env = config.env
    hosts = devices.hosts
    draws_live = config.report.live and hosts.is_leader and not env.renders_observations
    if config.schedule.overlap:
        env = dataclasses.replace(env, workers=True)
    require_room = functools.partial(memory.require_room_for_workers, config, devices)
    with Pool(env, WINDOW_SIZE if draws_live else None, hosts.own(env.count), require_room) as pool:
        if not env.exists:
            yield pool
            return
        leaders, known = hosts.gather((pool.spec if pool.count else None, pool.config))[0]
        assert leaders
        found = {key: getattr(known, key) for key in ("episode_steps", "has_images")}
        pool.config = dataclasses.replace(pool.config, **found)
        if known.is_jax and env.count % hosts.count:
            raise UserError(f"env.count must be a multiple of {hosts.count}, the number of hosts")
        if pool.count:
            pool.spec.require_same(leaders, "the environment of host 0")
        pool.spec, pool.while_waiting = leaders, devices.give_way
        yield pool


@contextlib.contextmanager
def _evaluator(run: Run) -> Iterator[Evaluator | HeldOut]:
    config = run.config
    if isinstance(run.tasks, NoTask):
        yield HeldOut(run, run.tasks.split)
        return
    size = video_size(config.env, run.pool.spec) if config.report.videos else None
    with Pool(config.evaluation_env, size) as pool:
        pool.while_waiting = run.devices.give_way
        evaluator.check_seeding(pool)
        limit = config.evaluation.max_steps
        kind = evaluator_class(pool)
        yield run.tasks.evaluator(kind(pool, run.actor, config.seed, limit, video_size=size))


def _own_dataset(
    devices: Devices,
    stop: StopRequest,
    config: Config,
    spec: Spec,
    folder: Path,
    claim_folder: Callable[[], None],
) -> str:
    """Collects the dataset that `dataset.collect` asks for, unless the folder has it already."""
    quality = config.dataset.collect
    out = folder / run_folder.DATASET
    if quality and not devices.hosts.gather((out / native.HEADER).exists())[0]:
        behaviour = dataset_maker.behaviour_for(config, spec).checked()
        kind = TaskCollection if config.agent.adapts else dataset_maker.Collection
        source = kind(behaviour, config.dataset)
        log.info("There is no dataset.path, so the run collects %s data into %s.", quality, out)
        claim_folder()
        if source.needs_training:
            source.train(train_on, devices, stop, folder / run_folder.BEHAVIOUR)
        if devices.hosts.is_leader:
            source.write(out, folder / run_folder.BEHAVIOUR)
        devices.hosts.meet()
    return str(out)


# Trains several seeds of one config together, each into an ordinary run folder.

MAX_SEEDS = 1024


def train_seeds(
    config: Config, seeds: Sequence[int], workdir: str | os.PathLike[str] | None = None
) -> list[Path]:
    """Trains or resumes a run for each seed, in shared compiled calls, and returns their folders.

    These are `workdir/seed<seed>`, or each seed's default folder. Several hosts divide the seeds.
    If a seed fails the others go on, and its error is raised at the end, as `train` would raise it.
    """
    if len(seeds) > MAX_SEEDS:
        raise UserError(f"at most {MAX_SEEDS:,} seeds train together, not {len(seeds):,}")
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must be one or more different numbers, not {list(seeds)}")
    configs = {seed: config.override({"seed": seed}).checked() for seed in seeds}
    folders = {
        seed: files.as_path(workdir) / f"seed{seed}" if workdir else run_folder.default_folder(own)
        for seed, own in configs.items()
    }
    if workdir and (files.as_path(workdir) / run_folder.CONFIG_FILE).exists():
        raise UserError(f"{workdir} is the folder of a single run; choose another --workdir")
    with starting(config) as (devices, stop):
        if len(seeds) < (hosts := devices.hosts.count):
            raise UserError(f"{hosts} hosts need at least as many seeds, not {len(seeds)}")
        runs = {f"seed {seed}": (configs[seed], folders[seed]) for seed in seeds}
        train_together(train_on, devices, stop, runs)
    return list(folders.values())
