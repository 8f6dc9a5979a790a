"""`jaxwm export`: copies what acts, or what predicts, into a small folder of its own."""

import dataclasses
from pathlib import Path
from typing import Literal

import jax

from jaxwm import files, folders, redaction
from jaxwm.aliases import PyTree, Settings
from jaxwm.data import stored
from jaxwm.errors import UserError
from jaxwm.inference import stablehlo
from jaxwm.inference.model import require_predictor
from jaxwm.key_rules import matches
from jaxwm.runs import named_arrays, provenance, run_folder
from jaxwm.runs.weights import EXPORT_DESCRIPTION, EXPORT_WEIGHTS, TASKS_FILE, Weights, read_weights

# A folder with one of these endings would pass for a file that it is not.
_FILE_FORMATS = (
    ".onnx", ".pt", ".pth", ".ckpt", ".safetensors", ".tflite", ".pb", ".h5", ".keras", ".mlir",
    ".mlirbc", ".vmfb", ".pkl", ".pickle", ".npz", ".zip", ".engine", ".trt", ".mlmodel", ".pte",
)  # fmt: skip


def export(
    run: Path,
    out: Path,
    step: int | str | None = None,
    overrides: Settings | None = None,
    with_model: bool = False,
    kind: Literal["jaxwm", "stablehlo"] = "jaxwm",
    trust: bool = False,
) -> int:
    """Writes a new folder, and returns the step of its weights.

    `overrides` change how the export acts, such as the size of its planner.
    """
    if out.suffix.lower() in _FILE_FORMATS:
        raise UserError(
            f"an export is a folder, and not a {out.suffix} file; name it {out.stem!r}. Other "
            "runtimes can read the one that --format stablehlo writes"
        )
    if with_model and kind != "jaxwm":
        raise UserError(f"--format {kind} writes a policy alone, so it does not go with --model")
    folders.require_empty(out)
    weights = read_weights(run, step, trust)
    if overrides:
        weights = _acting_with(weights, overrides)
    if kind == "stablehlo":
        stablehlo.write(weights, out)
    else:
        _write(weights, out, with_model)
    return weights.step


def _write(weights: Weights, out: Path, with_model: bool) -> None:
    agent = weights.build_agent()
    parts = [agent.policy, *([require_predictor(agent, weights).weights] if with_model else [])]

    def select(state: PyTree) -> list[PyTree]:
        return [part(state) for part in parts]

    names = select(named_arrays.names(jax.eval_shape(agent.init, jax.random.key(0))))
    arrays = jax.tree.leaves(weights.restore(agent, select))
    details = {key: x for key, x in weights.description.items() if key in provenance.KEYS}
    details |= {"step": weights.step, "untrained": weights.untrained, "chosen": weights.is_chosen}
    content = run_folder.described(weights.config, weights.spec, **details)
    content |= redaction.redacted(weights.config.to_json())
    with folders.staged(out) as partial:
        named = dict(zip(jax.tree.leaves(names), arrays, strict=True))
        stored.write_npz(partial / EXPORT_WEIGHTS, named)
        if weights.config.agent.adapts:
            files.write_json(partial / TASKS_FILE, files.read_json(weights.path / TASKS_FILE))
        # A signature would pass a stranger's names off as this user's.
        own = run_folder.signed(content) if weights.is_trusted else content
        files.write_json(partial / EXPORT_DESCRIPTION, own)


def _acting_with(weights: Weights, overrides: Settings) -> Weights:
    config = weights.config.override(overrides)
    for key in overrides:
        if not matches(key, config.agent.acting_keys):
            raise UserError(f"{key} cannot be changed in an export")
    config = config.checked()
    config.require_effective(weights.spec)
    return dataclasses.replace(weights, config=config)
