"""The command line's grammar."""

import argparse
import csv
import functools
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxwm import __version__, errors
from jaxwm.cli import commands
from jaxwm.data.config import Quality
from jaxwm.errors import UserError
from jaxwm.files import as_path, is_local

_OVERRIDE = "--config."
_MAX_INCHES = 50
_CONFIG_HELP = (
    "FILE.py[:VARIANT] or PRESET[:VARIANT], such as configs/planet.py:cpu or planet:debug"
)


class _Parser(argparse.ArgumentParser):
    """A parser that raises `UserError` for a mistake, and suggests the nearest valid choice."""

    def __init__(self, **options: object) -> None:
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        if choices := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            valid = [name.strip("' ") for name in choices[2].split(",")]
            if nearest := errors.nearest_names(choices[1], valid):
                message += f"; did you mean {nearest[0]!r}?"
        raise UserError(f"{message} (see {self.prog} --help)")


class _Once(argparse.Action):
    """An option that says what to train, so that a second one must not replace the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, name: Any = None) -> None:
        if getattr(namespace, self.dest) not in (self.default, values):
            parser.error(f"{name} is given twice; `jaxwm sweep` takes lists, as in A,B")
        setattr(namespace, self.dest, values)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The options, with `handler` for the command and `overrides` for each `--config.KEY=VALUE`."""
    plain, overrides = _split_overrides(argv)
    if not plain:
        plain = ["train" if overrides else "--help"]
    elif plain[0].startswith("--") and plain[0] not in ("--help", "--version"):
        plain.insert(0, "train")
    options = _parser().parse_args(plain)
    if overrides and "overrides" not in options:
        raise UserError(f"jaxwm {plain[0]} takes no {_OVERRIDE}KEY=VALUE")
    options.overrides = overrides
    return options


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The words that argparse reads, and the value of each `--config.KEY`."""
    plain = []
    overrides = {}
    words = iter(argv)
    for word in words:
        if not word.startswith(_OVERRIDE):
            plain.append(word)
            continue
        key, has_value, value = word.removeprefix(_OVERRIDE).partition("=")
        if not has_value:
            value = next(words, "--")
            if value.startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE")
        overrides[key] = value
    return plain, overrides


def _count(text: str, limit: int = 10**6) -> int:
    if not text.isdecimal() or len(text) > 20 or not 1 <= int(text) <= limit:
        message = f"expected a whole number from 1 to {limit:,}, not {text!r}"
        raise argparse.ArgumentTypeError(message)
    return int(text)


def _seeds(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"expected whole numbers, as in 0,1,2,3, not {text!r}")
    return list(map(int, words))


def _names(text: str) -> list[str]:
    # Only a list with no commas is split at spaces, so that a path may hold one.
    names = [name.strip() for name in re.split(r"[,\n]" if "," in text else r"\s", text)]
    if not any(names):
        raise argparse.ArgumentTypeError(f"expected a list, as in A,B, not {text!r}")
    return list(filter(None, names))


def _columns(text: str) -> list[str]:
    """Names that commas divide. One that holds a comma goes in double quotes."""
    names = [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
    if not any(names):
        raise argparse.ArgumentTypeError(f"expected names of columns, as in A,B, not {text!r}")
    return list(filter(None, names))


def _add_columns(parser: argparse.ArgumentParser) -> None:
    """The options that say what a log's columns are."""
    add = functools.partial(parser.add_argument, type=_columns, action="extend", default=[])
    add("--inputs", metavar="U,V", help="the columns that are set, by name or by number from 1")
    add("--outputs", metavar="Y,Z", help="the columns to predict")
    add("--disturbances", metavar="W,X", help="columns that are measured, but cannot be set")
    add("--time", metavar="T", help="the clock, DATE,TIME or `rows` (default: a column like Time)")
    parser.add_argument("--episode", metavar="E", help="the column that tells runs apart")


def _renaming(text: str) -> tuple[str, str]:
    # The last sign divides it, since the name of a line may hold settings.
    old, _, new = text.rpartition("=")
    if not (old.strip() and new.strip()):
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, as in sac-cpu=SAC, not {text!r}")
    return old.strip(), new.strip()


def _inches(text: str) -> tuple[float, float]:
    sides = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*[xX]\s*([0-9]+(?:\.[0-9]+)?)\s*", text)
    if not sides or not all(1 <= float(side) <= _MAX_INCHES for side in sides.groups()):
        message = (
            f"expected a width and a height from 1 to {_MAX_INCHES}, as in 5.5x2, not {text!r}"
        )
        raise argparse.ArgumentTypeError(message)
    return float(sides[1]), float(sides[2])


def _local_path(text: str) -> Path:
    if not is_local(path := as_path(text)):
        raise argparse.ArgumentTypeError("expected a path on a local disk")
    return path


def _parser() -> argparse.ArgumentParser:
    """The parser of every command. Each is handled by the function of its name in `commands`."""
    parser = _Parser(prog="jaxwm", description="World-model reinforcement learning in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, overrides: str | None = None) -> argparse.ArgumentParser:
        subparser = subcommands.add_parser(
            name, help=summary, description=summary, epilog=overrides
        )
        subparser.set_defaults(handler=getattr(commands, name, None))
        if overrides:
            subparser.set_defaults(overrides={})
        return subparser

    any_key = "--config.KEY=VALUE changes any setting, as in --config.env.name=dmc/walker-walk."
    trust_help = "import and call the code that RUN names, even if somebody else made it"
    step_help = "a checkpoint's step, or best (default: the newest)"

    add = command("train", "Train an agent, or resume its run.", any_key).add_argument
    add("--config", action=_Once, required=True, help=_CONFIG_HELP)
    add("--workdir", type=as_path, help="default: runs/<config>-<variant>-<env>-seed<seed>")
    add("--profile", action="store_true", help="write a JAX trace into the run folder")
    together = "train these together, into WORKDIR/seed<seed>"
    add("--seeds", action=_Once, type=_seeds, metavar="A,B", help=together)
    add("--distributed", action="store_true", help="join a Cloud TPU, Slurm or Open MPI cluster")
    add("--coordinator", metavar="ADDRESS:PORT", help="join any other cluster, at its host 0")
    add("--hosts", type=_count, metavar="N", help="the number of processes in that cluster")
    add("--host-index", type=int, metavar="I", help="this process's index in it, from 0")

    fit = command("fit", "Learn a simulator from a table of measurements.", any_key)
    add = fit.add_argument
    add("log", nargs="+", metavar="LOG", help="a table, several, a folder or a LeRobot dataset")
    _add_columns(fit)
    test_help = "score on this, and not on the last fifth of LOG"
    add("--test", nargs="+", action="extend", default=[], metavar="LOG", help=test_help)
    add("--workdir", type=as_path, help="default: runs/sysid-default-<log>-seed<seed>")
    add("--config", action=_Once, default="sysid", help="another world model, such as planet:cpu")

    summary = "Train every config on every task with every seed, skipping what is finished."
    add = command("sweep", summary, any_key).add_argument
    axis = functools.partial(add, action=_Once)
    axis("--configs", type=_names, required=True, metavar="A,B", help="such as sac:cpu,tdmpc2:cpu")
    axis("--tasks", type=_names, default=[], metavar="X,Y", help="default: each config's own")
    axis("--seeds", type=_seeds, default=[0, 1, 2], metavar="A,B", help="default: 0,1,2")
    add("--workdir", type=as_path, help="the folder that holds the runs (default: runs)")
    submit = "submit each run with these options, as in --slurm='--time=4:00:00 --gpus=1'"
    add("--slurm", nargs="?", const="", metavar="OPTIONS", help=submit)
    add("--dry-run", action="store_true", help="print the commands, and run none")

    add = command("config", "Print every key of a config, with its meaning.", any_key).add_argument
    add("config", metavar="CONFIG", help=_CONFIG_HELP)

    env_keys = "--config.env.KEY=VALUE changes the environment, and --config.seed=N the episodes."
    add = command("evaluate", "Score a run or an export.", env_keys).add_argument
    add("run", type=as_path, metavar="RUN")
    on_data = "score the world model's predictions of this data, in place of the policy"
    add("--dataset", nargs="+", action="extend", default=[], metavar="LOG", help=on_data)
    add("--episodes", type=_count, metavar="N", help="default: the run's evaluation.episodes")
    add("--step", metavar="S", help=step_help)
    add("--stochastic", action="store_true", help="explore as in training")
    add("--video", action="store_true", help="write an MP4 per episode, and the model's pictures")
    add("--record", type=as_path, metavar="DIR", help="save the episodes as a new dataset")
    add("--out", type=as_path, metavar="DIR", help="result folder (default: in RUN/evaluations)")
    add("--json", action="store_true", help="print one JSON object")
    add("--trust", action="store_true", help=trust_help)

    acting_keys = "--config.agent.KEY=VALUE changes how it acts, such as the size of its planner."
    summary = "Copy a run's policy into a small, movable folder."
    add = command("export", summary, acting_keys).add_argument
    add("run", type=as_path, metavar="RUN")
    add("out", type=as_path, metavar="OUT")
    add("--step", metavar="S", help=step_help)
    add("--trust", action="store_true", help=trust_help)
    add("--model", action="store_true", help="add the world model, for jaxwm.load_model")
    formats = "jaxwm", "stablehlo"
    add("--format", choices=formats, default="jaxwm", help="stablehlo runs without JAX, as in IREE")

    add = command("status", "Say which runs are running, finished, stopped or failed.").add_argument
    add("runs", type=as_path, nargs="+", metavar="RUN", help="a run, or a folder of runs")
    add("--json", action="store_true", help="print one JSON list")

    add = command("plot", "Compare runs, grouped by config and task.").add_argument
    add("runs", type=as_path, nargs="+", metavar="RUN")
    figure_help = ".png, .pdf or .svg; a .csv goes beside it"
    add("--out", type=_local_path, required=True, metavar="FILE", help=figure_help)
    add("--metric", default="eval/return", help="default: eval/return")
    add("--x", choices=("steps", "seconds", "updates"), default="steps", help="default: steps")
    add("--bins", type=_count, default=30, metavar="N", help="default: 30")
    bands = "std", "sem", "ci", "range", "none"
    add("--band", choices=bands, default="std", help="the spread over seeds (default: std)")
    renaming = "another name for a line or a task; repeat it for more"
    add("--label", type=_renaming, action="append", default=[], metavar="OLD=NEW", help=renaming)
    add("--title", metavar="TEXT", help="above the whole figure")
    add("--xlabel", metavar="TEXT")
    add("--ylabel", metavar="TEXT")
    add("--size", type=_inches, metavar="WxH", help="of the whole figure in inches, as in 5.5x2")
    curves = "draw the curves in a file with the columns step, reward and seed; repeat it for more"
    add("--published", type=_local_path, action="append", default=[], metavar="CSV", help=curves)
    add("--scores", type=_local_path, metavar="FILE", help="write the final scores as .csv or .tex")

    dataset = command("dataset", "Inspect and make datasets.")
    actions = dataset.add_subparsers(required=True, metavar="ACTION")
    info = actions.add_parser("info", help="Check a dataset, and count what it holds.")
    info.set_defaults(handler=commands.dataset_info)
    add = info.add_argument
    add("path", type=as_path, metavar="PATH")
    _add_columns(info)
    add("--skip-faulty", action="store_true", help="count faulty episodes and go on")
    add("--allow-pickle", action="store_true", help="read a pickle, which can run any code")
    length = functools.partial(_count, limit=10**18)
    add("--episode-length", type=length, metavar="N", help="the time limit, if it is unmarked")
    add("--terminals-are-timeouts", action="store_true", help="treat every ending as a timeout")
    add("--json", action="store_true", help="print one JSON object")

    collect = actions.add_parser("collect", help="Record a new dataset.", epilog=any_key)
    collect.set_defaults(handler=commands.dataset_collect, overrides={})
    add = collect.add_argument
    add("out", type=as_path, metavar="OUT")
    add("--quality", required=True, choices=typing.get_args(Quality))
    add("--episodes", type=_count, metavar="N", help="episodes of each task (default: 10)")
    tasks = functools.partial(_count, limit=10**4)
    add("--tasks", type=tasks, metavar="N", help="tasks to draw from a family, such as meta/grid")
    add("--held-out", type=_count, metavar="N", help="tasks to hold out (default: half)")
    add("--config", action=_Once, help="the task, and the agent to train (default: sac:cpu)")
    add("--workdir", type=as_path, help="folder for that agent's run, or its runs by task")

    doctor = command("doctor", "Check this machine, and what a config would cost.", any_key)
    doctor.add_argument("--config", action=_Once, help=_CONFIG_HELP)
    return parser
