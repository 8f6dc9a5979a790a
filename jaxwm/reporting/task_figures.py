"""The plots of a run on several tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxwm.reporting.figures import panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def paths(episodes: Mapping[str, tuple[np.ndarray, ...]], view: tuple[float, float]) -> Figure:
    """For each title, positions, [T, 2], over a picture whose axes both span `view`."""
    figure, axes = panels(list(episodes), "", x_is_count=False)
    for axis, (scene, positions) in zip(axes, episodes.values(), strict=True):
        axis.imshow(scene, extent=2 * view)
        axis.plot(*positions.T, marker=".")
    return figure


def embedding_map(embeddings: np.ndarray, vectors: np.ndarray, is_held_out: np.ndarray) -> Figure:
    """`embeddings`, [N, D], on their first principal axes, coloured along that of their tasks."""
    titles = ["Training tasks", "Held-out tasks"]
    figure, axes = panels(titles, "first principal component", x_is_count=False)
    points = _principal(embeddings)
    colours = _principal(vectors)[:, 0]
    limits = {"vmin": colours.min(), "vmax": colours.max()}
    for axis, own in zip(axes, (~is_held_out, is_held_out), strict=True):
        axis.scatter(points[own, 0], points[own, 1], 12, colours[own], cmap="turbo", **limits)
        axis.update_datalim(points)
    return figure


def _principal(x: np.ndarray) -> np.ndarray:
    """The first two principal components: [N, D] to [N, 2]."""
    centred = np.pad(x - x.mean(0), ((0, 0), (0, 1)))
    return centred @ np.linalg.svd(centred, full_matrices=False).Vh[:2].T
