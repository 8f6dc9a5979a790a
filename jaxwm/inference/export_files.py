"""The two forms of an export: a folder of weights, and one StableHLO function with them inside."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm import files, redaction, settings
from jaxwm.agents.base import Agent, Arrays
from jaxwm.aliases import Array, Json, PyTree
from jaxwm.data import stored
from jaxwm.envs.spec import CLEAN_IMAGE, Entry
from jaxwm.errors import UserError
from jaxwm.runs import provenance, run_folder
from jaxwm.runs.weights import EXPORT_DESCRIPTION, EXPORT_WEIGHTS, TASKS_FILE, Weights, array_names

# A folder with one of these endings would pass for a file that it is not.
_FILE_FORMATS = (
    ".onnx", ".pt", ".pth", ".ckpt", ".safetensors", ".tflite", ".pb", ".h5", ".keras", ".mlir",
    ".mlirbc", ".vmfb", ".pkl", ".pickle", ".npz", ".zip", ".engine", ".trt", ".mlmodel", ".pte",
)  # fmt: skip

PROGRAM = "policy.mlir"
INTERFACE = "interface.json"

_KEY_BROADCAST = re.compile(
    r"%(\d+) = (stablehlo\.broadcast_in_dim) (%[^,]+)"
    r"(, dims = \[0\] : \(tensor<1xui32>\) -> tensor<1x1x1x)"
)


def require_new(out: Path) -> None:
    """Refuses a folder that holds anything, or whose name is that of a file."""
    if out.suffix.lower() in _FILE_FORMATS:
        raise UserError(
            f"an export is a folder, and not a {out.suffix} file; name it {out.stem!r}. Other "
            "runtimes can read the one that --format stablehlo writes"
        )
    files.require_empty(out)


def named(agent: Agent, select: Callable[[PyTree], PyTree], part: PyTree) -> dict[str, Array]:
    """The arrays of the `part` of a state that `select` picks, under their stored names."""
    names = select(array_names(jax.eval_shape(agent.init, jax.random.key(0))))
    return dict(zip(jax.tree.leaves(names), jax.tree.leaves(jax.device_get(part)), strict=True))


def write_folder(
    source: Weights,
    arrays: Mapping[str, Array],
    out: Path,
    sections: Mapping[str, Json] | None = None,
    further_files: Mapping[str, bytes] | None = None,
) -> None:
    """Writes some `arrays` of a run or an export, with its description and further `sections`."""
    details = {key: x for key, x in source.description.items() if key in provenance.KEYS}
    details |= {"step": source.step, "untrained": source.untrained, "chosen": source.is_chosen}
    content = run_folder.described(source.config, source.spec, **details, **(sections or {}))
    content |= redaction.redacted(source.config.to_json())
    with files.staged(out) as partial:
        stored.write_npz(partial / EXPORT_WEIGHTS, arrays)
        for name, data in (further_files or {}).items():
            files.write_bytes(partial / name, data)
        if source.config.agent.adapts:
            files.write_json(partial / TASKS_FILE, files.read_json(source.path / TASKS_FILE))
        # A signature would pass a stranger's names off as this user's.
        own = run_folder.signed(content) if source.is_trusted else content
        files.write_json(partial / EXPORT_DESCRIPTION, own)


def portable(source: Weights) -> Weights:
    """Other compilers have their own convolutions, and need none of the forms for XLA's CPU."""
    keys = [key for key in settings.flatten(source.config) if key.endswith(".convolution")]
    config = settings.override(source.config, dict.fromkeys(keys, "native"))
    return dataclasses.replace(source, config=config)


def write_stablehlo(
    source: Weights,
    decide: Callable[[PyTree, Arrays, jax.Array, Arrays], tuple[jax.Array, PyTree, Arrays]],
    carry: PyTree,
    out: Path,
    further: Mapping[str, Array] | None = None,
) -> None:
    """Writes `main(seed, decision, memory, *observations, *further) -> (action, memory, ...)`.

    `decide(carry, observation, counters, further)` gets a batch of one. It returns an action in the
    environment's units, the next carry, and any other outputs by name.
    """
    spec, further = source.spec, further or {}
    entries = [entry for entry in spec.for_acting if entry.key != CLEAN_IMAGE]
    leaves, structure = jax.tree.flatten(carry)
    edges = np.cumsum([0, *(leaf.size for leaf in leaves)])
    outputs = ["action", "memory"]

    def main(seed: jax.Array, decision: jax.Array, memory: jax.Array, *values: jax.Array) -> tuple:
        observation = {x.key: x.for_agent(y)[None] for x, y in zip(entries, values, strict=False)}
        if len(entries) < len(spec.for_acting):
            observation[CLEAN_IMAGE] = observation[entries[0].key]
        spans = zip(leaves, edges, edges[1:], strict=False)
        parts = [memory[start:stop].reshape(x.shape).astype(x.dtype) for x, start, stop in spans]
        counters = jax.lax.bitcast_convert_type(jnp.stack([seed, decision]), jnp.uint32)[None]
        given = dict(zip(further, values[len(entries) :], strict=True))
        action, carry, others = decide(
            jax.tree.unflatten(structure, parts), observation, counters, given
        )
        outputs.extend(others)
        flat = [x.ravel().astype(jnp.float32) for x in jax.tree.leaves(carry)]
        return action, jnp.concatenate(flat or [memory]), *others.values()

    # A policy that remembers nothing gets one unused number, since not every runtime takes none.
    inputs = {
        "seed": jax.ShapeDtypeStruct((), np.int32),
        "decision": jax.ShapeDtypeStruct((), np.int32),
        "memory": jax.ShapeDtypeStruct((max(int(edges[-1]), 1),), np.float32),
        **{f"observation/{entry.key}": given_as(entry) for entry in entries},
        **{name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in further.items()},
    }
    traced = jax.jit(main, keep_unused=True).trace(*inputs.values())
    lowered = traced.lower(lowering_platforms=("cpu",))
    interface = {
        "inputs": _listed(inputs),
        "outputs": _listed(dict(zip(outputs, lowered.out_info, strict=True))),
        "env": source.config.env.name,
        "action_repeat": source.config.env.action_repeat,
        "step": source.step,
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


def given_as(entry: Entry) -> jax.ShapeDtypeStruct:
    """The array as which a StableHLO function takes an entry of the observation."""
    is_bytes = entry.kind == "image" and entry.image_scale == 1
    dtype = np.int32 if entry.choices else np.uint8 if is_bytes else np.float32
    return jax.ShapeDtypeStruct(entry.source_shape, dtype)


def _listed(arrays: dict[str, jax.ShapeDtypeStruct]) -> list[Json]:
    return [{"name": k, "shape": x.shape, "dtype": x.dtype.name} for k, x in arrays.items()]
