"""A window that shows frames as they are collected."""

import importlib
import os

import numpy as np

WINDOW_SIZE = 256


class LiveView:
    """A pygame window, which needs a display. Closing it leaves training running."""

    def __init__(self, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        # An accelerated window would take the OpenGL context away from MuJoCo.
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
        self._pygame = pygame = importlib.import_module("pygame")
        pygame.display.init()
        driver = pygame.display.get_driver()
        if driver in ("dummy", "offscreen") and "SDL_VIDEODRIVER" not in os.environ:
            raise OSError("there is no display")
        self._window = pygame.display.set_mode((WINDOW_SIZE, WINDOW_SIZE))
        pygame.display.set_caption(title)

    def show(self, frame: np.ndarray) -> bool:
        """Draws uint8 [H, W, 3], and says whether the window is still open."""
        pygame = self._pygame
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self.close()
            return False
        surface = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._window.blit(pygame.transform.scale(surface, self._window.get_size()), (0, 0))
        pygame.display.flip()
        return True

    def close(self) -> None:
        """Closes the window."""
        self._pygame.display.quit()
