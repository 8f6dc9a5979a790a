"""One function per command. Each imports what it needs, so that `--help` and errors are quick."""

import ast
import contextlib
import functools
import inspect
import itertools
import json
import os
import re
import sys
import textwrap
import typing
from argparse import Namespace
from collections.abc import Iterator, Mapping

import jaxwm
from jaxwm import files, settings
from jaxwm.errors import UserError
from jaxwm.reporting.console import aligned, error_table, show_messages

# The options that name a log's columns, each as its key under `dataset` does.
_COLUMNS = ("inputs", "outputs", "disturbances", "time", "episode")


def train(options: Namespace) -> None:
    """Trains or resumes one run, or one for each of `--seeds`."""
    overrides = dict(options.overrides)
    if options.profile:
        overrides["report.profile"] = True
    if options.seeds and "seed" in overrides:
        raise UserError("--config.seed would do nothing beside --seeds")
    _join_hosts(options)
    config = jaxwm.load_config(options.config, overrides)
    if options.seeds:
        jaxwm.train_seeds(config, options.seeds, options.workdir)
    else:
        jaxwm.train(config, options.workdir)


def fit(options: Namespace) -> None:
    """Trains or resumes a run that learns from a log alone."""
    first, *others = options.log
    given = {name: getattr(options, name) for name in (*_COLUMNS, "test")}
    given |= {"path": first, "more_paths": others}
    keys = {"env.name": "none"} | {f"dataset.{name}": x for name, x in given.items() if x}
    for key in keys.keys() & options.overrides.keys():
        raise UserError(f"jaxwm fit sets {key} itself")
    with _keys_as_flags(*_COLUMNS, "test"):
        jaxwm.train(jaxwm.load_config(options.config, keys | options.overrides), options.workdir)


@contextlib.contextmanager
def _keys_as_flags(*names: str) -> Iterator[None]:
    """The readers name config keys, and a command has flags in their place."""
    try:
        yield
    except UserError as error:
        key = rf"dataset\.({'|'.join(names)})\b(=true)?"
        message = re.sub(key, lambda match: "--" + match[1].replace("_", "-"), str(error))
        raise UserError(message) from error


def _join_hosts(options: Namespace) -> None:
    """Joins the cluster that the options name, or with `--distributed` the one that JAX detects."""
    from jaxwm.parallel import hosts

    named = options.coordinator, options.hosts, options.host_index
    if named == (None, None, None):
        if options.distributed:
            hosts.join()
        return
    if None in named:
        raise UserError("--coordinator, --hosts and --host-index go together")
    if not 0 <= options.host_index < options.hosts:
        raise UserError(f"--host-index must be from 0 to {options.hosts - 1}")
    if not re.fullmatch(r".+:[0-9]+", options.coordinator):
        raise UserError(f"--coordinator must be ADDRESS:PORT, and not {options.coordinator!r}")
    hosts.join(*named)


def sweep(options: Namespace) -> None:
    """Trains or submits a grid of runs."""
    from jaxwm.cli import sweep

    axes = options.configs, options.tasks, options.seeds
    sweep.run(sweep.grid(*axes, options.overrides, options.workdir), options.slurm, options.dry_run)


def config(options: Namespace) -> None:
    """Prints every key of a config on a line of its own, with its value and its meaning."""
    try:
        config = jaxwm.load_config(options.config, options.overrides)
    except UserError:
        # An offline preset is shown without its dataset. Other mistakes are raised again.
        config = jaxwm.load_config(options.config, {"dataset.path": "REQUIRED"} | options.overrides)
    if config.arrangement.is_open and not config.is_for_accelerator:
        from jaxwm.parallel import devices, process

        process.use_cpu_if_taken()
        config = config.arranged(not devices.Devices().is_cpu)
    if note := config.arrangement.note(settings.flatten(config)):
        print(note, file=sys.stderr)
    if config.env.may_have_own_limit:
        print(
            "A run reads the environment's time limit, which its discount and budget may follow. "
            "To see those here, give it as --config.env.episode_steps=N.",
            file=sys.stderr,
        )
    meanings = key_meanings(config)
    lines = []
    for key, value in settings.flatten(config).items():
        setting = f"{key}={spell_value(value)}"
        lines.append(f"{setting:<44}  {meanings[key]}".rstrip())
    # In one write, so that `| head` cannot close the pipe half way.
    sys.stdout.write("\n".join(lines) + "\n")


def evaluate(options: Namespace) -> None:
    """Scores a run or an export, and prints the result."""
    from jaxwm.evaluation.evaluate import Request, score
    from jaxwm.parallel import process

    show_messages()
    process.use_cpu_if_taken()
    fields = (
        "run",
        "overrides",
        "episodes",
        "step",
        "stochastic",
        "video",
        "record",
        "out",
        "trust",
        "dataset",
    )
    with _output_to_stderr() if options.json else contextlib.nullcontext():
        result = score(Request(**{field: getattr(options, field) for field in fields}))
    if "rmse" in result and not options.json:
        _print({name: x for name, x in result.items() if not isinstance(x, dict | list)})
        print(f"\n{aligned(error_table(result))}")
    else:
        _print(result, options.json)


def export(options: Namespace) -> None:
    """Copies a run's policy into a folder of its own."""
    from jaxwm.inference import exporting
    from jaxwm.parallel import process

    process.use_cpu()
    show_messages()
    what = options.step, options.overrides, options.model, options.format, options.trust
    parts, step = exporting.export(options.run, options.out, *what)
    print(f"Exported the {parts} of step {step} to {options.out}")


def status(options: Namespace) -> None:
    """Prints the state and the progress of each run."""
    from jaxwm.runs import status

    found = {path: status.runs_in(path) for path in options.runs}
    if not any(found.values()):
        raise UserError(f"{options.runs[0]} is not a run folder, and holds none")
    for path in (path for path, runs in found.items() if not runs):
        print(f"warning: {path} is not a run folder, and is left out.", file=sys.stderr)
    statuses = [status.read(run) for runs in found.values() for run in runs]
    if options.json:
        rows = (own._asdict().items() for own in statuses)
        print(json.dumps([{k: x for k, x in row if x not in (None, (), [])} for row in rows]))
        return
    rows_of_text = []
    for own in statuses:
        remark = own.error or "; ".join(text.partition(":")[0] for text in own.diagnoses)
        rows_of_text.append((own.run, own.state, f"{own.step:,}/{own.budget:,}", remark))
    print(aligned(rows_of_text))


def plot(options: Namespace) -> None:
    """Draws a figure that compares runs, writes its points beside it, and prints final scores."""
    from jaxwm.plotting import comparison, scores
    from jaxwm.plotting.comparison import Look

    show_messages()
    look = Look(options.title, options.xlabel, options.ylabel, options.size, options.band != "none")
    further = options.band, dict(options.label), options.published, options.scores
    axes = options.metric, options.x, options.bins
    plotted = comparison.plot(options.runs, options.out, *axes, comparison.Options(look, *further))
    header = "task", "config", "until", "mean and 95% interval", "seeds"
    texts = scores.spelt(plotted.scores, " +- ")
    rows = [(*x[:2], f"{x.until:,.0f}", text, str(x.runs)) for x, text in texts.items()]
    print(aligned([header, *rows]))
    print("Wrote", ", ".join(str(x) for x in (options.out, plotted.table, options.scores) if x))


def dataset_info(options: Namespace) -> None:
    """Checks a dataset, and prints what it holds."""
    from jaxwm.data.config import DatasetConfig
    from jaxwm.data.dataset import Dataset

    names = ("skip_faulty", "allow_pickle", "episode_length", "terminals_are_timeouts")
    with _keys_as_flags(*names, *_COLUMNS):
        given = {name: getattr(options, name) for name in (*names, *_COLUMNS)}
        dataset = Dataset(options.path, settings.checked(DatasetConfig(**given)))
        summary = dataset.summary()
    for fault in dataset.faults:
        print(f"skipped: {fault}", file=sys.stderr)
    _print(summary, options.json)


def dataset_collect(options: Namespace) -> None:
    """Records a dataset, after training a behaviour policy if its quality needs one."""
    from jaxwm.data.config import UNTRAINED, DatasetConfig
    from jaxwm.data.dataset import Dataset
    from jaxwm.runs import run_folder
    from jaxwm.training import dataset_maker
    from jaxwm.training.dataset_maker import TaskCollection
    from jaxwm.training.train import starting, train_on

    show_messages()
    files.require_empty(options.out)
    if options.episodes and options.quality.endswith("replay"):
        raise UserError(f"--episodes would do nothing: {options.quality} is all that training saw")
    if options.held_out and not options.tasks:
        raise UserError("--held-out needs --tasks")
    if options.tasks == 1:
        raise UserError("--tasks must be at least 2; for one, set --config.env.task_vector")
    if options.workdir and options.quality in UNTRAINED:
        raise UserError(f"--workdir would do nothing: {options.quality} actions need no training")
    config = jaxwm.load_config(options.config or "sac:cpu", options.overrides)
    dataset_maker.require_effective(options.overrides, options.quality)
    if config.agent.adapts:
        raise UserError("--config names the agent that collects, such as sac:cpu or dqn:cpu")
    behaviour = dataset_maker.behaviour(config, options.quality)
    counts = {"tasks": options.tasks, "held_out_tasks": options.held_out} if options.tasks else {}
    wanted = DatasetConfig(collect=options.quality, episodes=options.episodes or 10, **counts)
    collection = TaskCollection if options.tasks else dataset_maker.Collection
    source = collection(behaviour, wanted)
    default = run_folder.default_folder(behaviour)
    if options.tasks:
        default = default.with_name(f"{default.name}-tasks")
    workdir = options.workdir or default
    if source.needs_training:
        with starting(behaviour) as (devices, stop):
            source.train(train_on, devices, stop, workdir)
    source.write(options.out, workdir)
    _print(Dataset(options.out).summary())


def doctor(options: Namespace) -> None:
    """Describes this machine and, given a config, what its run would cost."""
    from jaxwm.training import doctor

    if options.overrides and not options.config:
        raise UserError("--config.KEY=VALUE needs --config")
    show_messages()
    config = jaxwm.load_config(options.config, options.overrides) if options.config else None
    _print(doctor.machine())
    if config:
        print(f"\nDry run of {options.config}...", flush=True)
        _print(doctor.dry_run(config))


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keeps what an environment prints, also from a worker or from C, out of the JSON."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _print(values: Mapping[str, object], as_json: bool = False) -> None:
    """Prints names and values in two columns, or as one JSON object."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return " ".join(map(text, value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    if as_json:
        print(json.dumps(values))
        return
    width = max(map(len, values))
    for name, value in values.items():
        print(f"{name:<{width}}  {text(value)}", flush=True)


# Describes config keys. A key's meaning is the comment above its dataclass field.


def key_meanings(config: object) -> dict[str, str]:
    """By dotted name, the comment of each key and section, and a key's choices if it has any."""
    found = {}
    for prefix, section in settings.sections(config):
        kind: type = type(section)
        comments: dict[str, str] = {}
        # A field that is declared again without a comment keeps that of its base.
        for base in reversed(kind.__mro__):
            comments |= _comments(base)
        for name, hint in typing.get_type_hints(kind).items():
            meaning = comments.get(name, "")
            if choices := _choices(hint):
                meaning += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
            found[prefix + name] = meaning.strip()
    return found


def spell_value(value: object) -> str:
    """A value as it is typed after `--config.KEY=`."""
    if isinstance(value, tuple):
        return ",".join(map(spell_value, value))
    if isinstance(value, dict):
        return json.dumps(value)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


@functools.cache
def _comments(kind: type) -> dict[str, str]:
    """The comments above the fields that a class itself declares, if its source can be read."""
    try:
        source = textwrap.dedent(inspect.getsource(kind))
        definition = typing.cast(ast.ClassDef, ast.parse(source).body[0])
    except (OSError, TypeError, SyntaxError):
        return {}
    lines = [line.strip() for line in source.split("\n")]
    comments = {}
    for node in definition.body:
        upwards = reversed(lines[: node.lineno - 1])
        block = list(itertools.takewhile(lambda line: line.startswith("#"), upwards))
        if block and isinstance(node, ast.AnnAssign):
            comments[ast.unparse(node.target)] = " ".join(x.lstrip("# ") for x in reversed(block))
    return comments


def _choices(hint: object) -> list[object]:
    """The values of each `Literal` in a type."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for inner in typing.get_args(hint) for choice in _choices(inner)]
