"""Stores a tiny run, export and dataset in today's format: python -m tests.make_fixture"""

import shutil

import jaxwm
from jaxwm import files
from jaxwm.evaluation import evaluate
from jaxwm.inference import exporting
from tests.helpers import FIXTURES, QUIET

TINY = QUIET | {
    "env.name": "tests.toys:Echo",
    "env.repeatable": True,
    "steps": 45,  # In the middle of an episode.
    "evaluation.episodes": 1,
    "schedule.random_steps": 20,
    "schedule.every": 20,
    "agent.sample_latents": False,
    "agent.model.belief": 4,
    "agent.model.hidden": 4,
    "agent.model.head": (4,),
    "agent.model.coder.embedding": 4,
    "agent.model.coder.hidden": (4,),
}

if __name__ == "__main__":
    folder = FIXTURES / f"format-{files.FORMAT_VERSION}"
    files.require_empty(folder)
    run = jaxwm.train(jaxwm.load_config("planet:debug", TINY), folder / "run")
    evaluate.score(evaluate.Request(run, record=folder / "dataset", out=folder / "result"))
    exporting.export(run, folder / "export")
    shutil.rmtree(run / "videos")
    for name in ("report.html", ".lock", ".status.json"):
        (run / name).unlink(missing_ok=True)
    for marker in run.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax puts the folder's absolute path in it.
