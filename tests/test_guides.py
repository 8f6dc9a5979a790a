"""Runs the guides' code and commands as a reader would, in one folder but at smaller sizes."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from jaxwm.main import main
from tests.helpers import ROOT

PAGES = "tutorial.md", "model.md", "studies.md", "extending.md", "log-to-controller.md"
SMALLER = {
    r"(planet|sac)([:-])cpu": r"\1\2debug",
    r"--workdir": "--config.env.time_limit=10 --config.evaluation.episodes=1 --workdir",
    r"(steps\W+|every\W+|>= )(\d)000": r"\1\g<2>0",
    r"(--config planet:debug)": r"\1 --config.schedule.every=10",
    r"range\(15\)": "range(1)",
    r"--seeds 0,1 --workdir (\S+)": r"--workdir \1/seed0",
}


def follow(page, replacements=SMALLER):
    """The names that the page's Python defines. A block that is to be saved becomes that file."""
    text, names = (ROOT / "docs" / page).read_text(), {}
    for pattern, replacement in replacements.items():
        text = re.sub(pattern, replacement, text)
    for before, language, code in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.DOTALL):
        if saved := re.search(r"Save \w+ as `(.*?)`", before):
            Path(saved[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for command in code.replace("\\\n", "").splitlines():
                assert main(shlex.split(command)[1:]) == 0, command
    return names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in "room", "boiler":
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_the_tutorial_and_the_guides_that_go_on_from_it(folder):
    _, model, study = map(follow, PAGES[:3])
    assert (folder / "heating.pdf").exists() and "PlaNet" in (folder / "scores.tex").read_text()
    assert "kilowatts_mean" in (folder / "runs/planet/seed0/report.html").read_text()
    assert model["samples"].observations.shape == (100, 10, 2) and len(study["scores"]) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("without_pages")
def test_the_guide_to_extending(folder, capsys):
    follow(PAGES[3])
    assert re.search(r"agent.slowness=0.1 +.*belief's squared change", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.usefixtures("without_pages")
def test_the_tutorial_from_a_log_to_a_controller(folder):
    names = follow(
        PAGES[4], {"--workdir": "--config.updates=80 --config.agent.members=2 --workdir"}
    )
    assert names["readings"][0] == pytest.approx(23, abs=0.3) and names["state"].is_feasible
    assert 53 < names["readings"][1] < 58 and (folder / "thermostat/cost.jaxexport").exists()
