"""Chooses MuJoCo's OpenGL back end.

MuJoCo fixes its back end on first import, and a bad one can crash the process, so each candidate
is tried in a process of its own.
"""

import functools
import logging
import os
import subprocess
import sys

from jaxwm.errors import UserError

log = logging.getLogger(__name__)

_DISABLED = "disable"
_BACKENDS = ("cgl", "glfw") if sys.platform == "darwin" else ("egl", "osmesa", "glfw")
_ADVICE = (
    "On Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri (for egl) or libosmesa6 "
    "(for osmesa). env.observation=state needs neither."
)
_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
context.free()
"""


def choose_backend(*, required: bool) -> None:
    """Leaves a working back end in `MUJOCO_GL`, or turns rendering off if it is not required."""
    chosen = os.environ.get("MUJOCO_GL")
    candidates = (chosen,) if chosen else _BACKENDS
    backend = next((name for name in candidates if _works(name)), None)
    if backend is None and required:
        if chosen and chosen != _DISABLED:
            raise UserError(
                f"MUJOCO_GL={chosen} cannot render here; unset it, or choose from "
                f"{', '.join(_BACKENDS)}. {_ADVICE}"
            )
        raise UserError(f"no OpenGL back end is available to render with. {_ADVICE}")
    if backend is None and chosen and chosen != _DISABLED:
        log.warning("MUJOCO_GL=%s cannot render here, so MuJoCo's rendering is off.", chosen)
    os.environ["MUJOCO_GL"] = backend or _DISABLED
    if required and backend == "egl":
        _warn_of_shared_gpu()


def advice_for(error: Exception) -> str:
    """What to add to an environment's own error, if it may come from the lack of a back end."""
    is_about_gl = os.environ.get("MUJOCO_GL") == _DISABLED and "GL" in str(error)
    return f". No OpenGL back end works here. {_ADVICE}" if is_about_gl else ""


@functools.cache
def _warn_of_shared_gpu() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") and "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        log.warning(
            "EGL numbers GPUs apart from CUDA_VISIBLE_DEVICES, so this job may render on another "
            "job's GPU. Set MUJOCO_EGL_DEVICE_ID to choose one."
        )


@functools.cache
def _works(backend: str) -> bool:
    if backend == _DISABLED:
        return False
    environment = {**os.environ, "MUJOCO_GL": backend}
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True)
    return probe.returncode == 0
