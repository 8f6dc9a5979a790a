"""The docs' commands are accepted, their paths and links exist, and their keys are current."""

import importlib.util
import re
import shlex

import pytest

import jaxwm
from docs import make_api, make_keys
from jaxwm.cli import arguments
from jaxwm.envs.pool import Pool
from tests.helpers import ROOT, require_playground
from tests.test_guides import PAGES as RUN_WHOLE

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAM = r"(?:^jaxwm|^python -m jaxwm\.main|launch/train\.sh|^launch/.* --(?= --config))"


def commands():
    """Those with optional parts in brackets are patterns, and not commands."""
    for page in PAGES:
        if page.name in RUN_WHOLE:
            continue
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            found = re.findall(f"{PROGRAM} (.*)", block.replace("\\\n", ""), re.MULTILINE)
            yield from (shlex.split(line, comments=True) for line in found if "[" not in line)


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_a_command_is_accepted(words):
    options = arguments.parse(words)
    if words[0] == "config":
        options.handler(options)
        return
    if not getattr(options, "config", None):
        return
    config = jaxwm.load_config(options.config, options.overrides)
    if config.env.family == "playground":
        require_playground()
    is_users_own = config.env.name.startswith("my_module") or config.env.distraction.clips
    if options.overrides and config.env.exists and not is_users_own:
        with Pool(config.preset({"env.count": 1, "env.workers": False}).env) as pool:
            config.agent.build(pool.spec)
            config.require_effective(pool.spec)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_modules_that_a_page_names_exist(page):
    text = page.read_text()
    folders = "benchmarks|configs|docs|examples|jaxwm|launch|tests"
    for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w/-]+\.(?:py|sh|md|csv)", text):
        assert (ROOT / path).exists()
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert importlib.util.find_spec(module), module


@pytest.mark.parametrize("maker", [make_keys, make_api])
def test_a_generated_page_is_current(maker):
    if maker.PAGE.read_text(encoding="utf-8") != maker.page():
        pytest.fail(f"{maker.PAGE.name} is stale; run: {maker.COMMAND}")
