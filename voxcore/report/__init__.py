"""The self-contained HTML page that every analysis and live run writes."""

from voxcore.report.page import Report, Section, format_p, versions
from voxcore.report.style import PALETTE, new_figure

__all__ = ["PALETTE", "Report", "Section", "format_p", "new_figure", "versions"]
