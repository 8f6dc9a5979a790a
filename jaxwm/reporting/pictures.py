"""The pictures of a run's evaluations, in `videos/<step>`: their names, and their removal."""

from pathlib import Path

from jaxwm import folders

# Starts the name of a picture that has no caption of its own.
OWN_PREFIX = "agent-"
# By a regular expression for a file's stem, in the order of the report.
CAPTIONS = {
    "episode-[0-9]{3,}": "Evaluation episodes",
    "paths": "Paths in held-out tasks, to the green goal",
    "embeddings": "Embeddings of logged contexts, coloured by task",
    "rewards": "Real against predicted reward, per decision",
    "evaluation": "Evaluation: the real frame above its reconstruction",
    "validation": "Evaluation episodes, as the agent sees them and expects them",
    "batch": "Sequences of a training batch",
    "histograms": "Values in a training batch",
    "open_loop": "Open-loop prediction: the real frame above the one predicted from actions alone",
    "open_loop_values": "Open-loop prediction of reward and vectors, from actions alone",
    "plan": "One plan: what it really did, above what the model imagined",
    "plan_values": "One plan: its real and imagined reward and vectors",
    rf"{OWN_PREFIX}\w+": "The agent's own pictures",
}
_STEM = f"({'|'.join(CAPTIONS)})"


def folder_of(run: Path, step: int) -> Path:
    """Where the pictures of the evaluation at `step` go."""
    return run / "videos" / f"{step:010d}"


def steps(run: Path) -> list[int]:
    """The steps that have a folder of pictures, rising."""
    return sorted(int(path.name) for path in folders.named(run / "videos", "[0-9]{10,}"))


def with_stem(folder: Path, stem: str) -> list[Path]:
    """The pictures in an evaluation's folder that go under one caption."""
    return folders.named(folder, rf"{stem}\.(png|mp4)")


def remove(run: Path, step: int) -> None:
    """Deletes the pictures of one evaluation, and nothing that a user has put beside them."""
    folder = folder_of(run, step)
    for frames in folders.named(folder, f"{_STEM}_frames"):
        folders.remove_own(frames, r"[0-9]{4,}\.png")
    folders.remove_own(folder, rf"{_STEM}\.(png|mp4)")
