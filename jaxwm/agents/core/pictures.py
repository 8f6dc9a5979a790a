"""What CoRe and its baselines see, let through their gate, and expect."""

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays
from jaxwm.agents.core.model import CoreModel
from jaxwm.agents.core.perception import Perception
from jaxwm.aliases import Params
from jaxwm.data.rows import Rows


def clips(
    perception: Perception, model: CoreModel | None, params: Params, rows: Rows, known: jax.Array
) -> Arrays:
    """Clips, uint8 [B, T, H, W, C], for each camera and kind, of viewed `rows`, [B, T, ...].

    The open loop sees only the steps that `known`, [B, T], marks.
    """
    view = rows.observation
    decoded = {}
    if model and "decoder" in params:
        features = perception.features(params, view)
        key, prior_key = jax.random.split(jax.random.key(0))
        states, _ = model.head_states(params, model.filter(params, features, rows, key), prior_key)
        blind = model.filter(params, features, rows, key, known)
        states["open loop"] = model.head_states(params, blind, prior_key)[0]["posterior"]
        for title, state in states.items():
            predicted = model.predict(params, state, features.shape[-1])
            decoded[title] = model.decode(params["decoder"], predicted, view)

    shown: Arrays = {}
    for index, camera in enumerate(perception.spec.images):
        stacks = view[f"image{index}"] / 255
        newest = slice(-camera.shape[2], None)
        own = {"input": stacks[..., newest]}
        if gate := params["gate"].get(f"image{index}"):
            own["gate"] = perception.masks(gate, stacks)[..., newest]
        if perception.has_clean_image:
            own["clean"] = view[f"target{index}"] / 255
        own |= {title: frames[f"target{index}"] for title, frames in decoded.items()}
        # The numbers keep the rows in order, since a compiled call sorts its keys.
        shown |= {f"{index:02d}{row} {title}": x for row, (title, x) in enumerate(own.items())}
    return jax.tree.map(lambda x: jnp.round(255 * jnp.clip(x, 0, 1)).astype(jnp.uint8), shown)
