"""Shows MuJoCo and dm_control an EGL with four GPUs, listed in another order than CUDA's.

Each is really Mesa. The library and CUDA number of every device that draws go to the file `DRAWN`.
"""

import ctypes
import os
import sys
import types

os.environ["PYOPENGL_PLATFORM"] = "egl"

from mujoco.egl import egl_ext as egl

CUDA_NUMBERS = [2, 0, 3, 1]
mesa = egl.eglQueryDevicesEXT()[-1]
display = egl.eglGetPlatformDisplayEXT(egl.EGL_PLATFORM_DEVICE_EXT, mesa, None)
opened = []


def opener(library):
    def open_display(platform, device, attributes):
        if opened and device != opened[0]:
            return ctypes.cast(1 + device, egl.EGLDisplay)  # It differs, and nothing draws on it.
        opened.append(device)
        with open(os.environ["DRAWN"], "a") as file:
            print(library, device, file=file)
        return display

    return open_display


egl.eglQueryDevicesEXT = lambda: CUDA_NUMBERS
egl.eglQueryDeviceAttribEXT = lambda device, _: device
egl.eglGetPlatformDisplayEXT = opener("mujoco")

# dm_control opens its device as its package is imported, so its extensions are replaced before.

theirs = types.ModuleType("egl_ext")
vars(theirs).update(vars(egl), eglGetPlatformDisplayEXT=opener("dm_control"))
sys.modules["dm_control._render.pyopengl.egl_ext"] = theirs
