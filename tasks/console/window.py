"""The participant's PsychoPy window."""

import os
import time
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import Any

from PIL import ImageColor

from tasks.console.painter import Painter
from tasks.console.site import ScreenSettings
from tasks.screens import Screen
from voxcore.errors import UserError


def _count_screens() -> int:
    import pyglet

    try:
        return len(pyglet.canvas.get_display().get_screens())
    except pyglet.canvas.xlib.NoSuchDisplayException:
        raise UserError(
            "there is no display to open the task's window on. Run this at the console. "
            "For a simulated participant, `voxloop task` has --no-window."
        ) from None


class Window:
    """Shows each screen as one image, painted ahead of its onset."""

    def __init__(self, settings: ScreenSettings) -> None:
        os.environ.setdefault("PSYCHOPYNOPACKAGES", "1")
        import psychopy
        from psychopy import logging

        logging.console.setLevel(logging.ERROR)
        if settings.number >= (count := _count_screens()):
            raise UserError(
                f"there is no screen {settings.number}: this computer has {count}, numbered from "
                "0. Connect the projector, or change number under [screen] in the site file."
            )
        # psychopy.visual can't be imported without a display.
        from psychopy.visual.window import Window as PsychoPyWindow

        self._window = PsychoPyWindow(
            size=settings.window or (800, 600),
            fullscr=settings.window is None,
            screen=settings.number,
            units="pix",
            color="black",
            allowGUI=False,
            checkTiming=False,
            autoLog=False,
            title="voxloop",
        )
        self._window.mouseVisible = False
        width, height = map(int, self._window.clientSize)
        self._painter = Painter((width, height), settings)
        self._stimulus = lru_cache(maxsize=16)(self._make_stimulus)
        self.prepare(Screen())  # the first drawing compiles shaders
        flips = []
        for _ in range(12):
            self.flip()
            flips.append(time.perf_counter())
        self.frame = median(late - early for early, late in pairwise(flips))
        self.description = f"PsychoPy {psychopy.__version__}, {width} × {height} pixels"

    def verify(self, screens: Iterable[Screen]) -> None:
        self._painter.verify(screens)

    def load(self, screen: Screen) -> None:
        self._stimulus(screen)

    def prepare(self, screen: Screen) -> None:
        from pyglet import gl

        gl.glClearColor(*(part / 255 for part in ImageColor.getrgb(screen.background)[:3]), 1.0)
        gl.glClear(gl.GL_COLOR_BUFFER_BIT)
        self._stimulus(screen).draw()
        gl.glFinish()

    def flip(self) -> None:
        self._window.flip(clearBuffer=False)

    def keep_alive(self) -> None:
        self._window.winHandle.dispatch_events()

    def close(self) -> None:
        self._stimulus.cache_clear()
        self._window.close()

    def _make_stimulus(self, screen: Screen) -> Any:
        from psychopy.visual.image import ImageStim

        image = self._painter.paint(screen)
        return ImageStim(self._window, image, size=image.size, interpolate=False, autoLog=False)
