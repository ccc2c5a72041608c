"""Philips: classic and enhanced DICOM. Neither holds slice times."""

import math

from realtime.sources.formats.fields import Fields
from realtime.sources.formats.vendor import Vendor

_ECHOES = 0x2001_1014
_SLICES = 0x2001_1018
_TECHNIQUE = 0x2001_1020
_DYNAMICS = 0x2001_1081
_SCALE_SLOPE = 0x2005_100E


class Philips(Vendor):
    name = "Philips"

    def is_functional(self) -> bool:
        # Philips calls its echo-planar scans plain gradient echo in the standard attribute.
        dynamic = self.volumes() > 1 and not self.is_3d
        return "EPI" in self.header.text(_TECHNIQUE) or dynamic or super().is_functional()

    def is_diffusion(self) -> bool:
        return self.header.text(_TECHNIQUE).upper().startswith("DWI") or super().is_diffusion()

    def is_t1(self) -> bool:
        return (self.is_3d and self.header.text(_TECHNIQUE).startswith("T1TFE")) or super().is_t1()

    def slices(self) -> int:
        return self.header.binary(_SLICES, "i4")

    def echoes(self) -> int:
        return self.header.binary(_ECHOES, "i4")

    def volumes(self) -> int:
        return super().volumes() or self.header.integer(_DYNAMICS)

    def clocks(self, frame: Fields) -> list[float]:
        return [math.nan]

    def scaling(self, frame: Fields) -> tuple[float, float]:
        """To the "floating point" value, which alone is comparable between scans."""
        slope, intercept = super().scaling(frame)
        scale = frame.binary(_SCALE_SLOPE, "f4")
        return (1 / scale, intercept / (slope * scale)) if scale else (slope, intercept)
