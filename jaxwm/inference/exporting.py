"""`jaxwm export`: a small folder of what acts or predicts, or one StableHLO function."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm import files, redaction, settings
from jaxwm.aliases import Json, PyTree, Settings
from jaxwm.data import stored
from jaxwm.envs.spec import CLEAN_IMAGE, Entry
from jaxwm.errors import UserError
from jaxwm.inference.actor import decide
from jaxwm.inference.model import require_predictor
from jaxwm.runs import provenance, run_folder
from jaxwm.runs.weights import (
    EXPORT_DESCRIPTION,
    EXPORT_WEIGHTS,
    TASKS_FILE,
    Weights,
    array_names,
    read_weights,
)
from jaxwm.settings import key_matches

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
    files.require_empty(out)
    weights = read_weights(run, step, trust)
    if overrides:
        weights = _acting_with(weights, overrides)
    if kind == "stablehlo":
        write_stablehlo(weights, out)
    else:
        _write(weights, out, with_model)
    return weights.step


def _write(weights: Weights, out: Path, with_model: bool) -> None:
    agent = weights.build_agent()
    parts = [agent.policy, *([require_predictor(agent, weights).weights] if with_model else [])]

    def select(state: PyTree) -> list[PyTree]:
        return [part(state) for part in parts]

    names = select(array_names(jax.eval_shape(agent.init, jax.random.key(0))))
    arrays = jax.tree.leaves(weights.restore(agent, select))
    details = {key: x for key, x in weights.description.items() if key in provenance.KEYS}
    details |= {"step": weights.step, "untrained": weights.untrained, "chosen": weights.is_chosen}
    content = run_folder.described(weights.config, weights.spec, **details)
    content |= redaction.redacted(weights.config.to_json())
    with files.staged(out) as partial:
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
        if not key_matches(key, config.agent.acting_keys):
            raise UserError(f"{key} cannot be changed in an export")
    config = config.checked()
    config.require_effective(weights.spec)
    return dataclasses.replace(weights, config=config)


# A policy as one StableHLO function, with its weights inside, for runtimes such as IREE.

PROGRAM = "policy.mlir"
INTERFACE = "interface.json"

_KEY_BROADCAST = re.compile(
    r"%(\d+) = (stablehlo\.broadcast_in_dim) (%[^,]+)"
    r"(, dims = \[0\] : \(tensor<1xui32>\) -> tensor<1x1x1x)"
)


def write_stablehlo(weights: Weights, out: Path) -> None:
    """Writes `main(seed, decision, memory, *observations) -> (action, memory)` to a folder."""
    config, spec = weights.config, weights.spec
    if config.agent.adapts:
        raise UserError("a meta-RL policy needs a context, which --format stablehlo cannot take")
    # Other compilers have their own convolutions, and need none of the forms that suit XLA's CPU.
    keys = [key for key in settings.flatten(config) if key.endswith(".convolution")]
    config = settings.override(config, dict.fromkeys(keys, "native"))
    agent = dataclasses.replace(weights, config=config).build_agent()
    policy = jax.device_get(weights.policy(agent))
    entries = [entry for entry in spec.for_acting if entry.key != CLEAN_IMAGE]
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: agent.initial_carry(1)))
    edges = np.cumsum([0, *(leaf.size for leaf in leaves)])

    def main(seed: jax.Array, decision: jax.Array, memory: jax.Array, *values: jax.Array) -> tuple:
        observation = {
            entry.key: entry.for_agent(value)[None]
            for entry, value in zip(entries, values, strict=True)
        }
        if len(entries) < len(spec.for_acting):
            observation[CLEAN_IMAGE] = observation[entries[0].key]
        spans = zip(leaves, edges, edges[1:], strict=False)
        parts = [memory[start:stop].reshape(x.shape).astype(x.dtype) for x, start, stop in spans]
        counters = jax.lax.bitcast_convert_type(jnp.stack([seed, decision]), jnp.uint32)[None]
        inputs = jax.tree.unflatten(structure, parts), observation, counters
        action, carry, _ = decide(agent, jax.tree.map(jnp.asarray, policy), inputs, explore=False)
        flat = [x.ravel().astype(jnp.float32) for x in jax.tree.leaves(carry)]
        return spec.action.for_environment(action[0]), jnp.concatenate(flat or [memory])

    # A policy that remembers nothing gets one unused number, since not every runtime takes none.
    inputs = {
        "seed": jax.ShapeDtypeStruct((), np.int32),
        "decision": jax.ShapeDtypeStruct((), np.int32),
        "memory": jax.ShapeDtypeStruct((max(int(edges[-1]), 1),), np.float32),
        **{f"observation/{entry.key}": _given_as(entry) for entry in entries},
    }
    traced = jax.jit(main, keep_unused=True).trace(*inputs.values())
    lowered = traced.lower(lowering_platforms=("cpu",))
    interface = {
        "inputs": _listed(inputs),
        "outputs": _listed(dict(zip(("action", "memory"), lowered.out_info, strict=True))),
        "env": config.env.name,
        "action_repeat": config.env.action_repeat,
        "step": weights.step,
    }
    with files.staged(out) as partial:
        files.write_bytes(partial / PROGRAM, _for_iree(lowered.as_text()).encode())
        files.write_json(partial / INTERFACE, interface)


def _for_iree(program: str) -> str:
    """The same function, with a barrier before each half of a random key is given more axes.

    IREE 3.14 would merge that with the slice before it, into an operation that it then refuses.
    """
    barrier = (
        r"%half\1 = stablehlo.optimization_barrier \3 : tensor<1xui32>\n    %\1 = \2 %half\1\4"
    )
    return _KEY_BROADCAST.sub(barrier, program)


def _given_as(entry: Entry) -> jax.ShapeDtypeStruct:
    is_bytes = entry.kind == "image" and entry.image_scale == 1
    dtype = np.int32 if entry.choices else np.uint8 if is_bytes else np.float32
    return jax.ShapeDtypeStruct(entry.source_shape, dtype)


def _listed(arrays: dict[str, jax.ShapeDtypeStruct]) -> list[Json]:
    return [{"name": k, "shape": x.shape, "dtype": x.dtype.name} for k, x in arrays.items()]
