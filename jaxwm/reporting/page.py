"""`report.html`: a run's result, latest pictures and curves, on a page that needs no other file."""

import base64
import collections
import datetime
import html
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from jaxwm import files
from jaxwm.aliases import Settings
from jaxwm.reporting import figures
from jaxwm.reporting.console import duration, error_table, goal_summary, spelt, spelt_alike
from jaxwm.reporting.metrics import PHASE_MARK, History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILE_NAME = "report.html"

_REFRESH = '<meta http-equiv="refresh" content="30">'
_STATE = re.compile(r'<p class="state \w+">.*?</p>', re.DOTALL)
_NOT_LEARNING = re.compile(
    r"^(train|time|time_share|faults)/|loss_std/|action_error/|^tasks/.*_std$"
    r"|^eval/(?!\w+_error$|disagreement|rate|loss_)"
)
# Each panel takes about a tenth of a second to draw.
_MAX_INFO_PANELS = 24
_DPI = 120
# A wider picture scrolls on a narrow screen, since it would shrink to nothing.
_WIDE_PIXELS = 700
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 76rem;
  margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.3rem; margin: 0 0 .5rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
.result b { font-size: 2rem }
.state { display: inline-block; margin: 0; padding: .1rem .6rem; border-radius: .3rem }
.running { background: #dbeafe } .finished { background: #dcfce7 }
.stopped { background: #fef3c7 } .failed { background: #fee2e2 }
.diagnosis { margin: .5rem 0; padding: .5rem .8rem; background: #fef3c7;
  border-left: .3rem solid #d97706 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr));
  gap: .5rem 1.5rem; align-items: start }
figure { margin: 0 }
figcaption { font-size: .9rem; color: #555; width: 0; min-width: 100% }
img, video { display: block; max-width: 100% }
.grid:has(video) { display: flex; flex-wrap: wrap }
video { height: 22rem; object-position: left; image-rendering: pixelated }
@media (max-width: 56rem) { figure, video { width: 100% } video { height: auto; max-height: 70vh } }
.wide { overflow-x: auto } .wide img { min-width: 44rem }
td { padding: 0 1.5rem 0 0; font: 13px monospace; vertical-align: top }
.errors th, .errors td { padding: .1rem 1.5rem .1rem 0; text-align: left; font: inherit;
  overflow-wrap: normal }
.errors th { color: #555 } .errors td:nth-child(2) { font-weight: bold }
"""


def write_page(
    folder: Path,
    history: History,
    settings: Settings,
    newest_pictures: Path | None,
    diagnoses: Iterable[tuple[str, str, str]] = (),
    notes: Iterable[str] = (),
) -> None:
    """Writes the page of a run that is under way in `folder`.

    Each of the `diagnoses` is a title, a finding and advice.
    """
    task = settings["env.name"]
    task = Path(settings["dataset.path"]).name if task == "none" else task
    title = html.escape(f"{settings['name']} on {task}, seed {settings['seed']}")
    parts = [f"<h1>{title}</h1>", _state("running", None), _result(history)]
    parts += (f"<p>{html.escape(note)}</p>" for note in notes)
    for diagnosis in diagnoses:
        name, finding, advice = map(html.escape, diagnosis)
        parts.append(f'<p class="diagnosis"><b>{name}</b>: {finding}. {advice}.</p>')
    shown = [
        (caption, path)
        for stem, caption in figures.CAPTIONS.items()
        for path in (figures.with_stem(newest_pictures, stem) if newest_pictures else ())
    ]
    parts += _section("Videos", (_video(*x) for x in shown if x[1].suffix == ".mp4"))
    parts += _section("Returns", map(_panel, figures.returns(history)))
    info = sorted(name for name in history.latest if name.startswith(("eval/info/", "train/info/")))
    heading = "What the environment reports"
    if len(info) > _MAX_INFO_PANELS:
        heading += f": the first {_MAX_INFO_PANELS} of {len(info)}"
    parts += _section(heading, (_panel(figures.curve(history, x)) for x in info[:_MAX_INFO_PANELS]))
    parts += [_picture(*x) for x in shown if x[1].suffix == ".png"]
    learned = (_panel(figures.curve(history, name)) for name in _curve_names(history))
    parts += _section("Learning: losses come with their standard deviation", learned)
    if timed := sorted(name for name in history.latest if name.startswith("time/")):
        parts += _section("Where the time goes", [_panel(figures.times(history, timed))])
    table = "".join(
        f"<tr><td>{html.escape(key)}<td>{html.escape(str(value))}"
        for key, value in settings.items()
    )
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width">{_REFRESH}'
        f"<title>{title}</title><style>{_STYLE}</style>"
    )
    body = f"{''.join(parts)}<h2>Settings</h2><table>{table}</table></html>"
    files.write_bytes(folder / FILE_NAME, (head + body).encode(errors="replace"))


def mark_state(folder: Path, state: str, cause: str | None = None) -> bool:
    """Changes the state on a run's page, which reloads only while it runs. False if it has none."""
    path = folder / FILE_NAME
    if not path.exists():
        return False
    text = path.read_text(encoding="utf-8", errors="replace").replace(_REFRESH, "")
    text, count = _STATE.subn(lambda _: _state(state, cause), text, 1)
    if count:
        text = text.replace("<title>", f"{_REFRESH}<title>", 1) if state == "running" else text
        files.write_bytes(path, text.encode(errors="replace"))
    return bool(count)


def _state(state: str, cause: str | None) -> str:
    now = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
    text = f"{state.capitalize()}, as of {now}" + (f": {cause}" if cause else "")
    return f'<p class="state {state}">{html.escape(text)}</p>'


def _result(history: History) -> str:
    latest = history.latest
    if "eval/relative_error" in latest:
        return _errors(latest)
    if "eval/return" not in latest:
        return "<p>The curves and videos come with the first evaluation.</p>"
    progress = f"{latest['updates']:,} updates and {duration(latest['seconds'])}"
    if "eval/random_success" in latest:
        return f'<p class="result">After {progress}, it {goal_summary(latest, "<b>{}</b>")}</p>'
    mean, std = spelt_alike(latest["eval/return"], latest.get("eval/return_std", 0))
    spread = f" ± {std}" if "eval/return_std" in latest else ""
    success = f" and success {latest['eval/success']:.0%}" if "eval/success" in latest else ""
    if (final := latest.get("eval/final_success")) not in (None, latest.get("eval/success")):
        success = f" and success {final:.0%} at the last step ({latest['eval/success']:.0%} at any)"
    baseline = latest.get("eval/random_return")
    random = "" if baseline is None else f" Random actions return {spelt(baseline)}."
    return (
        f'<p class="result">Evaluation return <b>{mean}</b>{spread}{success} '
        f"after {latest['env_steps']:,} simulator steps, {progress}.{random}</p>"
    )


def _errors(latest: Mapping[str, float]) -> str:
    by_column: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for name, value in latest.items():
        if parts := re.fullmatch(r"eval/(\w+)/(.*)", name, re.DOTALL):
            by_column[parts[1]][parts[2]] = value
    table = "".join(
        "<tr>" + "".join(f"<{'td' if number else 'th'}>{html.escape(cell)}" for cell in row)
        for number, row in enumerate(error_table(by_column))
    )
    return (
        f"<p>Errors over {latest['eval/rows']:,} held-out rows, in each column's own units. The "
        f"model reads the first rows, and then only the inputs.</p>"
        f'<table class="errors">{table}</table>'
    )


def _curve_names(history: History) -> list[str]:
    """The metrics to plot. Earlier phases come last, and one of a single call makes no curve."""
    names = (name for name in history.latest if "/" in name and not _NOT_LEARNING.search(name))
    shown = (name for name in names if PHASE_MARK not in name or len(history.curve(name).x) > 1)
    return sorted(shown, key=lambda name: (PHASE_MARK in name, name))


def _section(heading: str, cells: Iterable[str]) -> list[str]:
    """A heading above a grid, which has as many columns as fit the window."""
    joined = "".join(cells)
    return [f'<h2>{heading}</h2><div class="grid">{joined}</div>'] if joined else []


def _panel(figure: "Figure") -> str:
    figure.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
    return _image(image.getvalue(), figure.axes[0].get_title())


def _picture(caption: str, path: Path) -> str:
    content = path.read_bytes()
    kind = "wide" if Image.open(io.BytesIO(content)).width > _WIDE_PIXELS else "narrow"
    return f'<h2>{caption}</h2><div class="{kind}">{_image(content, caption)}</div>'


def _image(content: bytes, description: str) -> str:
    data = base64.b64encode(content).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{data}">'


def _video(caption: str, path: Path) -> str:
    data = base64.b64encode(path.read_bytes()).decode()
    video = f'<video loop muted autoplay playsinline src="data:video/mp4;base64,{data}"></video>'
    return f"<figure>{video}<figcaption>{caption}</figcaption></figure>"
