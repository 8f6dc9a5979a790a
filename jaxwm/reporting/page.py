"""`report.html`: a run's curves and latest pictures on one page that needs no other file."""

import base64
import html
import io
import re
from pathlib import Path

from jaxwm import files
from jaxwm.aliases import Settings
from jaxwm.reporting import figures, pictures
from jaxwm.reporting.console import duration
from jaxwm.reporting.history import History
from jaxwm.reporting.metrics import PHASE_MARK

FILE_NAME = "report.html"

_NOT_LEARNING = re.compile(
    r"^(train|time|time_share|faults)/|loss_std/|action_error/|^tasks/.*_std$"
    r"|^eval/(?!\w+_error$|disagreement|rate|loss_)"
)
_STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:72rem;margin:2rem auto;padding:0 1rem;"
    "color:#222}h2{font-size:1.1rem;margin-top:2rem}img,video{max-width:100%;display:block;"
    "margin:.5rem 0}td{padding:0 1.5rem 0 0;font:13px monospace}"
)


def write_page(folder: Path, history: History, settings: Settings, newest_pictures: Path) -> None:
    """Writes the page for the run in `folder`."""
    latest = history.latest
    title = html.escape(f"{settings['name']} on {settings['env.name']}, seed {settings['seed']}")
    parts = [
        f"<h1>{title}</h1><p>Evaluation return <b>{latest['eval/return']:.1f}</b> after "
        f"{latest['env_steps']:,} simulator steps, {latest['updates']:,} updates and "
        f"{duration(latest['seconds'])}.</p>"
    ]
    timed = sorted(name for name in latest if name.startswith("time/"))
    learned = _curve_names(history)
    for heading, figure in {
        "Returns": figures.returns(history),
        "Learning: losses come with their standard deviation": learned
        and figures.curves(history, learned),
        "Where the time goes": timed and figures.times(history, timed),
    }.items():
        if figure:
            figure.savefig(image := io.BytesIO(), format="png", dpi=90)
            parts += [f"<h2>{heading}</h2>", _embed(image.getvalue(), ".png", heading)]
    for stem, heading in pictures.CAPTIONS.items():
        if paths := pictures.with_stem(newest_pictures, stem):
            parts.append(f"<h2>{heading}</h2>")
            parts += [_embed(path.read_bytes(), path.suffix, heading) for path in paths]
    table = "".join(
        f"<tr><td>{html.escape(key)}<td>{html.escape(str(value))}"
        for key, value in settings.items()
    )
    with files.replacing(folder / FILE_NAME) as file:
        head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        body = f"{''.join(parts)}<h2>Settings</h2><table>{table}</table></html>"
        file.write(f"{head}<style>{_STYLE}</style>{body}".encode(errors="replace"))


def _curve_names(history: History) -> list[str]:
    """The metrics to plot. Earlier phases come last, and one of a single call makes no curve."""
    names = (name for name in history.latest if "/" in name and not _NOT_LEARNING.search(name))
    shown = (name for name in names if PHASE_MARK not in name or len(history.curve(name).x) > 1)
    return sorted(shown, key=lambda name: (PHASE_MARK in name, name))


def _embed(content: bytes, suffix: str, description: str) -> str:
    data = base64.b64encode(content).decode()
    if suffix == ".mp4":
        return f'<video controls loop muted autoplay src="data:video/mp4;base64,{data}"></video>'
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'
