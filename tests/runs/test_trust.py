"""A stranger's folder runs no code, and what is made to be shared holds no secret."""

import shutil
import sys

import pytest

import jaxwm
from jaxwm import UserError, files, redaction
from jaxwm.inference.exporting import export
from jaxwm.main import main
from jaxwm.runs import provenance, run_folder, status
from tests import toys
from tests.helpers import Q_AGENT, SMALL, small

pytestmark = pytest.mark.usefixtures("without_pages")

SECRET = "hunter2-of-the-plant"
CANARY = """
import pathlib, jaxwm
from examples.custom_agent import QConfig
from tests.toys import Bandit as make
pathlib.Path("ran").touch()
"""


def with_key(api_key):
    if api_key != SECRET:
        raise PermissionError(f"{api_key} is refused")
    return toys.Bandit()


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    export(jaxwm.train(small(report__page=False), folder / "run"), folder / "export")
    return folder


@pytest.fixture
def edited(own, tmp_path, monkeypatch):
    """Makes a copy of the export or the run with other names in it, beside a module `canary`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "canary.py").write_text(CANARY)

    def edit(kind="export", **sections):
        folder = shutil.copytree(own / kind, tmp_path / "theirs")
        path = folder / ("policy.json" if kind == "export" else "config.json")
        content = files.read_json(path)
        for name, value in sections.items():
            content[name] = content[name] | value if isinstance(value, dict) else value
        files.write_json(path, content)
        return folder

    yield edit
    sys.modules.pop("canary", None)


@pytest.mark.parametrize("signature", [{}, {"made_by": None}])
@pytest.mark.parametrize("kind", ["export", "run"])
@pytest.mark.parametrize(
    "env",
    [
        {"name": "os:mkdir", "options": {"path": "ran"}},
        {"name": "canary:make"},
        {"name": "gym/canary:CartPole-v1"},
        {"name": "gym/Hopper-v5", "options": {"xml_file": "../model.xml"}},
    ],
)
def test_a_strangers_environment_is_not_built(edited, tmp_path, capsys, kind, env, signature):
    theirs = edited(kind, env=env, **signature)
    assert main(["evaluate", str(theirs)]) == 2
    named = "xml_file=../model.xml" if "Hopper" in env["name"] else env["name"]
    assert named in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_an_export_does_not_launder_a_name_and_the_user_may_give_another(edited, tmp_path):
    theirs = edited(env={"name": "canary:make"})
    export(theirs, tmp_path / "copy")
    with pytest.raises(UserError, match="canary:make"):
        jaxwm.evaluate(tmp_path / "copy")
    mine = jaxwm.evaluate(theirs, overrides={"env.name": SMALL["env.name"]})
    assert not (tmp_path / "ran").exists()
    assert jaxwm.evaluate(theirs, trust=True)["returns"] == mine["returns"]
    assert main(["export", str(theirs), "trusted", "--trust"]) == 0
    assert jaxwm.evaluate(tmp_path / "trusted")["returns"] == mine["returns"]


@pytest.mark.parametrize(
    "open_it",
    [
        jaxwm.load_policy,
        jaxwm.load_model,
        jaxwm.evaluate,
        lambda theirs: export(theirs, theirs.parent / "copy"),
        lambda theirs: jaxwm.train(small(), theirs),
        lambda theirs: jaxwm.train(small(warm_start__path=theirs), theirs.parent / "new"),
    ],
)
@pytest.mark.parametrize("module", ["canary", "theirs.canary"])
def test_a_strangers_agent_is_not_imported(edited, tmp_path, open_it, module):
    theirs = edited("run", agent_class=f"{module}:QConfig")
    shutil.copy("canary.py", theirs)
    with pytest.raises(UserError, match=f"names '{module}:QConfig'.*--trust"):
        open_it(theirs)
    assert not (tmp_path / "ran").exists()


def test_a_trusted_agent_loads(edited, tmp_path):
    assert jaxwm.load_policy(edited(agent_class="canary:QConfig"), trust=True).action_repeat == 1
    assert (tmp_path / "ran").exists()


def test_a_rule_for_endings_counts_as_code():
    description = {"agent_class": "jaxwm.agents.mbpo:MBPOConfig", "agent": {"termination": "a:b"}}
    assert run_folder.named_agent_code(description) == ["a:b"]


def test_a_copy_is_still_ones_own_but_not_another_users(own, edited, tmp_path, monkeypatch):
    moved = edited()
    assert jaxwm.evaluate(moved)["returns"] == jaxwm.evaluate(own / "run")["returns"]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    with pytest.raises(UserError, match="lacks your signature"):
        jaxwm.evaluate(moved)
    assert (tmp_path / "other/jaxwm/key").stat().st_mode & 0o077 == 0


def test_a_run_with_no_signature_is_ones_own_where_it_was_trained(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "signature", lambda _: None)
    run = jaxwm.train(small(), tmp_path / "run")
    assert jaxwm.evaluate(run)["step"] == 120
    copy = shutil.copytree(run, tmp_path / "copy")
    beat = files.read_json(copy / status.FILE_NAME)
    files.write_json(copy / status.FILE_NAME, beat | {"time": beat["time"] - 60})
    with pytest.raises(UserError, match="lacks your signature"):
        jaxwm.evaluate(copy)


def test_a_secret_stays_in_the_runs_private_config(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.undo()  # The page is written.
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = {"env.name": f"{__name__}:with_key", "env.options.api_key": SECRET}
    settings |= {"report.wandb_project": "trial", "eval_every": 120}
    monkeypatch.setattr(sys, "argv", ["jaxwm", f"--config.env.options.api_key={SECRET}"])
    run = jaxwm.train(jaxwm.load_config(Q_AGENT, SMALL | settings), tmp_path / "run")
    export(run, tmp_path / "export")
    assert main(["evaluate", str(run), f"--record={tmp_path}/data", f"--out={tmp_path}/out"]) == 0
    every = (path for path in tmp_path.rglob("*") if path.is_file())
    assert [path for path in every if SECRET.encode() in path.read_bytes()] == [run / "config.json"]
    assert (run / "config.json").stat().st_mode & 0o077 == 0 and (run / "report.html").exists()

    with pytest.raises(UserError, match=r"pass --config\.env\.options\.api_key=VALUE"):
        jaxwm.evaluate(tmp_path / "export")
    again = jaxwm.evaluate(tmp_path / "export", overrides={"env.options.api_key": SECRET})
    assert again["mean_return"] == jaxwm.read_metrics(run)[-1]["eval/return"]
    assert SECRET not in status.cause_of(UserError(f"{SECRET} expired"), {"api_key": SECRET})


@pytest.mark.parametrize(
    ("options", "is_secret"),
    [
        ({"apiKey": "x"}, True),
        ({"AUTH_TOKEN": "x"}, True),
        ({"db": {"password": 1234}}, True),
        ({"credentials": {"user": "x"}}, True),
        ({"headers": [{"Authorization": "x"}]}, True),
        ({"url": "postgres://me:pw@db.invalid/plant"}, True),
        ({"url": "https://plant.invalid/?access_token=x"}, True),
        ({"plant_key": "a1b2c3d4e5"}, True),
        ({"reward_key": "score", "max_tokens": 5, "tokenizer": "bpe", "author": "x"}, False),
        (
            {"env_id": "CartPole-v1", "xml_file": "~/arm.xml", "spin": "up", "use_token": True},
            False,
        ),
    ],
)
def test_credentials_are_known_by_their_name_or_their_form(options, is_secret):
    assert (
        (redaction.redacted(options) != options) == is_secret == any(redaction.secrets_in(options))
    )


def test_a_private_file_is_no_more_readable_as_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "plant_login.py").write_text("PASSWORD = 1")
    (tmp_path / "plant_login.py").chmod(0o600)
    (tmp_path / "mine.py").write_text(
        "import plant_login\nfrom jaxwm.configs.sac import get_config"
    )
    config = jaxwm.load_config(tmp_path / "mine.py")
    provenance.keep_code(tmp_path / "run", config)
    (copy,) = tmp_path.glob("run/code/plant_login-*")
    assert copy.stat().st_mode & 0o077 == 0
    monkeypatch.setattr(files, "is_local", lambda _: False)  # A bucket has no modes.
    monkeypatch.setattr(files, "write_bytes", lambda path, *_, **__: written.append(path.name))
    written = []
    provenance.keep_code(tmp_path / "bucket", config)
    assert [name.partition("-")[0] for name in written] == ["mine"]


PLANT = '''
from tests.toys import Bandit
from plant_prices import PRICE
STEPS = 120
BONUS = 1

class Plant(Bandit):
    """Pays."""
    def pay(self, action):
        return PRICE * super().pay(action) + BONUS

def make():
    return Plant()
'''


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "plant_prices.py").write_text("PRICE = 2")
    (tmp_path / "own_plant.py").write_text(PLANT)
    yield tmp_path / "own_plant.py"
    for name in ("own_plant", "plant_prices"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("+ BONUS", "- BONUS", True),
        ("BONUS = 1", "BONUS = 2", True),
        ("PRICE = 2", "PRICE = 3", True),
        ("def make", "Plant.length = 3\ndef make", True),
        ("STEPS = 120", "STEPS = 240", False),
        ('"""Pays."""', '"""Pays well."""  # Indeed.', False),
    ],
)
def test_only_what_a_factory_uses_counts_as_its_code(plant, old, new, counts):
    before = provenance.environment_hashes("own_plant:make")
    for path in plant.parent.glob("*.py"):
        path.write_text(path.read_text().replace(old, new))
    assert (provenance.environment_hashes("own_plant:make") != before) == counts


def test_an_edited_environment_resumes_only_on_purpose(plant, tmp_path):
    config = small(env__name="own_plant:make")
    run = jaxwm.train(config, tmp_path / "run", lambda row: row["env_steps"] >= 40)
    plant.write_text(PLANT.replace("+ BONUS", "- BONUS"))
    with pytest.raises(UserError, match=r"own_plant\.py.*env\.allow_edits=true"):
        jaxwm.train(config, run)
    allowed = config.override({"env.allow_edits": True})
    jaxwm.train(allowed, run, lambda row: row["env_steps"] >= 80)
    assert status.read(jaxwm.train(config, run)).state == "finished"
