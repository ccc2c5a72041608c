"""Finding a font that can really draw a text: a missing glyph is otherwise a silent box."""

from functools import cache
from pathlib import Path

from matplotlib import font_manager, get_data_path
from matplotlib.ft2font import FT2Font

from voxcore.errors import UserError

_BUNDLED = str(Path(get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf")
# Simplified Chinese on Windows, macOS and Linux, tried before all the other fonts.
_PREFERRED = ("msyh.", "pingfang", "hiragino sans gb", "wqy-microhei", "notosanscjk-regular")


@cache
def _characters(font: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, FT2Font(font).get_charmap()))
    except (OSError, RuntimeError):
        return frozenset()


@cache
def _system_fonts() -> list[str]:
    fonts = sorted(
        font for font in font_manager.findSystemFonts() if "lastresort" not in font.lower()
    )
    return sorted(fonts, key=lambda font: not Path(font).name.lower().startswith(_PREFERRED))


def font_for(text: str, chosen: Path | None = None) -> str:
    """The file of a font with every character of `text`: the chosen one if it can, else another."""
    needed = {character for character in text if not character.isspace()}
    if chosen and not _characters(str(chosen)):
        raise UserError(f"{chosen} is not a font. Name a .ttf, .otf or .ttc file under [screen].")
    for font in ([str(chosen)] if chosen else []) + [_BUNDLED]:
        if needed <= _characters(font):
            return font
    for font in _system_fonts():
        if needed <= _characters(font):
            return font
    lacking = "".join(sorted(needed - _characters(_BUNDLED)))[:10]
    raise UserError(
        f"no font on this computer can draw all of '{text[:40]}' ({lacking}). Install one (for "
        "Chinese on Debian, fonts-wqy-microhei), or name its file as font under [screen]."
    )
