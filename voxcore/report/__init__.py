"""The self-contained HTML page that every analysis and live run writes."""

from voxcore.report.page import Notes, Report, Section, format_p, versions
from voxcore.report.style import CHANCE_LINE, PALETTE, new_figure, png

__all__ = [
    "CHANCE_LINE",
    "PALETTE",
    "Notes",
    "Report",
    "Section",
    "format_p",
    "new_figure",
    "png",
    "versions",
]
