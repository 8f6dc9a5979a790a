"""`jaxwm evaluate --dataset`, and the words and pictures for a model's errors on data."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxwm.agents.base import Report
from jaxwm.aliases import Json, Settings
from jaxwm.data import rows
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError
from jaxwm.evaluation import tasks
from jaxwm.evaluation.diagnoses import Diagnosis
from jaxwm.evaluation.free_runs import LINEAR, MODEL, UNCHANGED, Scores
from jaxwm.evaluation.latent_runs import scorer_of
from jaxwm.evaluation.reports import write_pictures
from jaxwm.inference import rollouts
from jaxwm.reporting import figures
from jaxwm.runs import run_folder
from jaxwm.runs.config import Config
from jaxwm.runs.weights import Weights
from jaxwm.settings import key_matches

#: A linear model is fitted to at most this many rows.
LINEAR_ROWS = 200_000
_MAX_PANELS = 12
# Another model is better if it has less than this share of the error.
_CLEARLY = 0.9
_FREE_KEYS = ("evaluation.context", "quick_compile", "dataset")
_FIXED_KEYS = tuple(f"dataset.{x}" for x in ("path", "more_paths", "test", "holdout", "collect"))


def score_on_data(
    weights: Weights, paths: Sequence[str], overrides: Settings, out: Path
) -> dict[str, Json]:
    """Scores a saved model on the data at `paths`, or else on its `dataset.test`."""
    for key in overrides:
        if not key_matches(key, _FREE_KEYS) or key in _FIXED_KEYS:
            raise UserError(f"{key} cannot be changed where predictions are scored")
    if not weights.is_trusted:
        env, unpickles = weights.config.env, weights.config.dataset.allow_pickle
        imports = env.family == "gym" and ":" in env.name  # To compare the data with the task.
        named = [env.name] * imports + ["dataset.allow_pickle"] * unpickles
        run_folder.refuse_untrusted(weights.path, named)
    model, own = rollouts.restored(weights)
    config = weights.config.override(overrides).checked()
    if not (paths := paths or config.dataset.test):
        raise UserError(
            f"{weights.path} has no environment; give data to predict, as --dataset LOG"
        )
    data = tasks.read_rows(paths, config, weights.spec)
    _require_same_width(config, weights)
    context, quick = config.evaluation.context, config.quick_compile
    scores = scorer_of(model, *data, context, lambda: _training_rows(weights), quick).score(own)
    write_pictures(out, pictures(scores))
    return {"dataset": ", ".join(paths), "step": weights.step, **scores.to_json()}


def _require_same_width(config: Config, weights: Weights) -> None:
    if len(config.dataset.disturbances) != len(weights.config.dataset.disturbances):
        raise UserError("dataset.disturbances must name as many columns as in training")


def _training_rows(weights: Weights) -> Rows | None:
    """The first of the rows that a run has learnt from, if they can still be found."""
    config = weights.config
    if not weights.is_trusted and config.dataset.path:
        return None  # A stranger's folder chooses no file to read.
    places = weights.description.get("places", {}) if weights.is_trusted else {}
    found = {key: places[key] for key in ("dataset.path", "dataset.more_paths") if key in places}
    usual = weights.path if config.steps else weights.path / run_folder.DATASET
    blocks, count = [], 0
    with contextlib.suppress(UserError):
        config = config.preset(found)
        for block in tasks.open_dataset(config.dataset.path or str(usual), config).blocks(
            weights.spec
        ):
            vectors = {key: x for key, x in block.observation.items() if x.ndim == 2}
            blocks.append(block._replace(observation=vectors))
            if (count := count + len(block.reward)) > LINEAR_ROWS:
                break
    return rows.concatenate(blocks).map(lambda x: x[:LINEAR_ROWS]) if blocks else None


def pictures(scores: Scores) -> Report:
    """The longest free run, and the error by horizon, for the first columns."""
    names, trace = scores.columns[:_MAX_PANELS], scores.longest
    shown = {kind: x for kind, x in trace.predicted.items() if kind != UNCHANGED}
    return {
        "free_run": lambda: figures.free_run(names, trace.real, shown, trace.interval),
        "horizons": lambda: figures.horizons(names, scores.by_horizon),
    }


def diagnose(scores: Scores, has_chosen: bool) -> Iterator[Diagnosis]:
    """What is wrong with a model. One that `has_chosen` has had a linear one to choose from."""
    if scores.relative_error >= 1:
        finding = f"its error is {scores.relative_error:.3g} times that guess's"
        advice = "Check that the inputs drive the outputs, and name any disturbance that is logged"
        yield Diagnosis('A model no better than "nothing changes"', finding, advice)
    if LINEAR not in scores.errors:
        return
    ratios = scores.errors[LINEAR] / np.maximum(scores.errors[MODEL], 1e-30)
    ratio = np.exp(np.log(ratios[ratios > 0]).mean()) if (ratios > 0).any() else 1
    if ratio < _CLEARLY:
        advice = "Use `jaxwm fit`, which keeps the better of the two"
        if has_chosen:
            advice = "These rows differ from those that it has learnt from, so log more like them"
        yield Diagnosis("A linear model is better", f"it has {ratio:.0%} of the error", advice)
