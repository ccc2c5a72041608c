"""What the participant sees, as plain data.

Positions and sizes are fractions of the screen's height, from its centre, with y upwards.
Everything fits a 4:3 screen, so x stays within ±0.66. Colours are CSS names or '#rrggbb'.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    """Centred text, wrapped to `width`. `size` is the height of the letters."""

    text: str
    x: float = 0.0
    y: float = 0.0
    size: float = 0.05
    colour: str = "white"
    width: float = 1.2


@dataclass(frozen=True)
class Box:
    """A rectangle centred on (x, y), with corners rounded by `radius`."""

    x: float
    y: float
    width: float
    height: float
    fill: str | None = None
    outline: str | None = None
    radius: float = 0.0


@dataclass(frozen=True)
class Picture:
    """An image file or a placeholder face, scaled to fit `width` by `height` undistorted."""

    source: str
    width: float
    height: float
    x: float = 0.0
    y: float = 0.0


Shape = Text | Box | Picture


@dataclass(frozen=True)
class Screen:
    """Shapes drawn in order on a plain background."""

    shapes: tuple[Shape, ...] = ()
    background: str = "black"


def ink(background: str) -> str:
    """The colour of text on a black or a white background."""
    return "black" if background == "white" else "white"


def message(text: str, background: str = "black", colour: str | None = None) -> Screen:
    """A few words in the middle of the screen."""
    return Screen((Text(text, size=0.065, colour=colour or ink(background)),), background)


def fixation(background: str = "black") -> Screen:
    """A cross in the middle of the screen."""
    arms = ((0.06, 0.006), (0.006, 0.06))
    return Screen(tuple(Box(0, 0, *arm, fill=ink(background)) for arm in arms), background)


def button_row(labels: Sequence[str], background: str = "black", y: float = -0.3) -> list[Shape]:
    """Labelled boxes from left to right, one for each button."""
    pitch = min(0.36, 1.28 / len(labels))
    shapes: list[Shape] = []
    for place, label in enumerate(labels):
        x = (place - (len(labels) - 1) / 2) * pitch
        shapes.append(Box(x, y, pitch - 0.015, 0.15, outline=ink(background), radius=0.015))
        shapes.append(Text(label, x, y, 0.029, ink(background), pitch - 0.03))
    return shapes


def page(
    title: str,
    body: str,
    figure: Sequence[Shape] = (),
    background: str = "black",
    footer: str = "Press any button to go on",
) -> Screen:
    """A page of instructions. A figure, if any, belongs below y = -0.05."""
    return Screen(
        (
            Text(title, y=0.42, size=0.055, colour=ink(background)),
            Text(body, y=0.15 if figure else 0.0, size=0.034, colour=ink(background)),
            *figure,
            Text(footer, y=-0.45, size=0.028, colour="grey"),
        ),
        background,
    )
