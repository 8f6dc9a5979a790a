"""A script that draws with the back end in `MUJOCO_GL`, and prints what drew as a line of JSON."""

import ctypes
import importlib
import json
import os

_GL_RENDERER = 0x1F01


def probe() -> dict[str, str | int]:
    """The fields of a `rendering.Renderer`. It raises or crashes if the back end does not work."""
    mujoco = importlib.import_module("mujoco")
    backend = os.environ["MUJOCO_GL"]
    context = mujoco.GLContext(8, 8)
    context.make_current()
    mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
    found: dict[str, str | int] = {"name": "the display's OpenGL"}
    if backend in ("egl", "osmesa"):  # The others' contexts are not PyOpenGL's.
        # OpenGL.GL would add a third to the time that this script takes.
        get_string = importlib.import_module("OpenGL.platform").PLATFORM.GL.glGetString
        get_string.restype = ctypes.c_char_p
        found["name"] = get_string(_GL_RENDERER).decode()
    if backend == "egl":
        found |= _egl_device()
    context.free()
    return found


def _egl_device() -> dict[str, int]:
    """Finds the device that MuJoCo chose. EGL gives the same display for a device every time."""
    egl = importlib.import_module("mujoco.egl.egl_ext")
    current = egl.eglGetCurrentDisplay()
    for index, device in enumerate(egl.eglQueryDevicesEXT()):
        display = egl.eglGetPlatformDisplayEXT(egl.EGL_PLATFORM_DEVICE_EXT, device, None)
        if display and display.address == current.address:
            return {"egl_index": index}
    return {}


if __name__ == "__main__":
    print(json.dumps(probe()))
