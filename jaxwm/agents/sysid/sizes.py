"""The sizes of a model, of its batches and of its budget that suit a log."""

import numpy as np

from jaxwm.agents.sysid import linear
from jaxwm.agents.sysid.linear import Series, Structure
from jaxwm.agents.sysid.model import StateSpace
from jaxwm.aliases import Settings
from jaxwm.errors import UserError
from jaxwm.integers import round_up

# An update solves a system of equations with one row for each parameter.
MAX_PARAMETERS = 5000
#: Updates between two checks of a short log. The usual phases are multiples of it.
CHECK_PERIOD = 20
_SHORT_LOG = 1500
# A training run spans this many of the linear model's time constants, within a range of rows.
_SETTLING, _RUN_ROWS = 4, (256, 6000)
_MIN_RUNS, _MAX_BATCH_ROWS = 3, 4096
# The entries of one member's Jacobian, which set an update's time.
_MAX_JACOBIAN = 1_500_000
_UPDATES = 160, 1600


def suiting(series: Series, structure: Structure, chosen: Settings) -> Settings:
    """A value for each of the agent's `data_keys`. Parts of `structure` may be None."""
    count, outputs = series.outputs.shape
    inputs = series.inputs.shape[1]
    hidden = chosen.get("agent.hidden", 8 if count < _SHORT_LOG else 16)
    _require_size(StateSpace(Structure(outputs, 1, 0, False), inputs, outputs, hidden))
    structure = linear.choose_structure(series, *structure)
    _require_size(model := StateSpace(structure, inputs, outputs, hidden))

    affordable = max(_MAX_JACOBIAN / model.size, model.size) / outputs
    settling = np.clip(_SETTLING * linear.fit(series, structure).time_constant, *_RUN_ROWS)
    steps = min(settling, series.usual_length, count / _MIN_RUNS, affordable)
    length = chosen.get("schedule.batch_length", model.memory + max(int(steps), 8))
    # Rows are lost to the start of each run, so a batch holds a short log more than once.
    batch_rows = min(1.4 * count, _MAX_BATCH_ROWS, affordable)
    usual = round_up(int(np.clip(2.5 * np.sqrt(count), *_UPDATES)), 2 * CHECK_PERIOD)
    updates = chosen.get("updates", usual)
    return {
        **{f"agent.{name}": x for name, x in structure._asdict().items()},
        "agent.hidden": hidden,
        # A short log can spare fewer rows, and its members differ more.
        "agent.members": 10 if count < _SHORT_LOG else 5,
        "agent.trial_updates": max(updates // 2, 1) if chosen["dataset.holdout"] else 0,
        "schedule.batch_size": max(round(batch_rows / length), _MIN_RUNS),
        "schedule.batch_length": length,
        "updates": updates,
    }


def _require_size(model: StateSpace) -> None:
    if model.size > MAX_PARAMETERS:
        raise UserError(
            f"a model of these columns has {model.size:,} parameters, and sysid fits at most "
            f"{MAX_PARAMETERS:,}. Name fewer outputs, lower agent.states, or use --config planet"
        )
