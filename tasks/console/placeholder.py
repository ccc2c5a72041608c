"""Drawn faces for rehearsals, each stamped so that nobody takes it for a real stimulus."""

from PIL import Image, ImageDraw, ImageFont

from tasks.console.fonts import font_for
from tasks.schedule import Dice, participant_number

_SKINS = ("#f6d7bd", "#e9bd96", "#cf9a6c", "#a9703f", "#7d4f2c")
_HAIR = ("#1e1a18", "#4a2c17", "#8a5a2b", "#d2ae5a", "#a8431c", "#9a9a9a")
_EYES = ("#3d2814", "#2f5f8f", "#3f6b3a")
_CLOTHES = ("#3b6ea5", "#a53b4b", "#3f8f6b", "#6b5a9b", "#555555", "#c98a2b")


def draw_placeholder(identity: str) -> Image.Image:
    """A 480 × 600 portrait that is always the same for one identity."""
    dice, long_hair = Dice(identity), participant_number(identity) % 2
    image = Image.new("RGB", (480, 600), "white")
    draw = ImageDraw.Draw(image)

    def between(low: float, high: float) -> float:
        return low + (high - low) * dice.uniform()

    def box(x: float, y: float, across: float, down: float) -> tuple[float, float, float, float]:
        return (240 + x - across, y - down, 240 + x + across, y + down)

    skin, hair, eyes = dice.pick(_SKINS), dice.pick(_HAIR), dice.pick(_EYES)
    width, height = between(115, 150), between(165, 195)
    if long_hair:
        draw.rounded_rectangle(box(0, 280, width + 35, height + 45), 150, fill=hair)
    draw.ellipse(box(0, 600, 210, 115), fill=dice.pick(_CLOTHES))
    draw.rounded_rectangle(box(0, 460, 52, 60), 40, fill=skin)
    draw.ellipse(box(0, 270, width, height), fill=skin, outline="#00000040")
    fringe = between(75, 100)
    draw.chord(box(0, 255 - height + fringe, width + 4, fringe + 10), 175, 365, fill=hair)
    apart, eye, brow, glasses = (
        between(45, 62),
        between(11, 17),
        between(-8, 8),
        dice.uniform() < 0.25,
    )
    for side in (-1, 1):
        draw.ellipse(box(side * apart, 255, 26, eye), fill="white", outline="black", width=2)
        draw.ellipse(box(side * apart, 255, 10, 10), fill=eyes)
        inner, outer = 240 + side * (apart - 26), 240 + side * (apart + 28)
        draw.line((inner, 220 + brow, outer, 220), fill=hair, width=5 if long_hair else 10)
        if glasses:
            draw.ellipse(box(side * apart, 255, apart - 4, 30), outline="black", width=4)
    draw.arc(box(0, 315, between(14, 26), 18), 10, 170, fill="#5a3820", width=4)
    mouth = box(0, between(360, 378), between(35, 58), between(10, 28))
    draw.arc(mouth, 15, 165, fill="#b03040" if long_hair else "#5a2820", width=8)
    draw.rectangle((0, 548, 480, 600), fill="#c00000")
    font = ImageFont.truetype(font_for("REHEARSAL"), 36)
    draw.text((240, 574), "REHEARSAL ONLY", fill="white", font=font, anchor="mm")
    return image
