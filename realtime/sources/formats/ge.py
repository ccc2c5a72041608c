"""GE: one file a slice. Slice times follow from the protocol, as no attribute holds them."""

import math
import re
import zlib
from functools import cached_property

from realtime.sources.formats.fields import Fields
from realtime.sources.formats.vendor import Vendor
from realtime.sources.settings import slice_turns
from realtime.sources.slabs import MAX_SLICES, Refused

_ECHOES = 0x0019_107E
_PULSE_SEQUENCE = 0x0019_109C
_RESEARCH_ECHOES = 0x0019_10A9
_DIFFUSION_DIRECTIONS = 0x0019_10E0
_LOCATIONS = 0x0021_104F
_PROTOCOL = 0x0025_101B
_COMPONENT = 0x0043_102F
_GROUP_DELAY = 0x0043_107C
_HYPERBAND = 0x0043_10B6


class GeneralElectric(Vendor):
    name = "GE"

    @cached_property
    def _protocol(self) -> str:
        """Lines like `SLICEORDER "1"`, which are gzipped after four bytes of length."""
        try:
            text = zlib.decompressobj(31).decompress(self.header.raw(_PROTOCOL)[4:], 1 << 20)
        except zlib.error:
            return ""
        return text.decode("latin-1")

    def setting(self, name: str) -> str:
        return self._protocol.partition(f'\n{name} "')[2].partition('"')[0]

    @cached_property
    def _is_multiphase(self) -> bool:
        """The plain EPI sequence, repeated; the alternative is the fMRI option, epiRT."""
        real_time = self.header.text(_PULSE_SEQUENCE).lower().startswith("epirt")
        return (
            "MPh" in self.setting("IOPT") and "FMRI" not in self.setting("IOPT") and not real_time
        )

    def check_wanted(self, functional: bool) -> None:
        super().check_wanted(functional)
        hidden = self.header.integer(_RESEARCH_ECHOES)
        images = self.header.integer("ImagesInAcquisition")
        if functional and hidden > self.echoes() and images == hidden * self.slices():
            raise Refused(
                f"{self.title} has {hidden} echoes that its headers do not tell apart, as some "
                "research sequences do. Use a sequence that numbers its echoes."
            )

    def is_diffusion(self) -> bool:
        return self.is_functional() and (
            self.header.text(_PULSE_SEQUENCE).lower().startswith("epi2")
            or "DIFF" in self.setting("IOPT")
            or ("SE" in self.header.words("ScanningSequence") and self._has_directions())
        )

    def _has_directions(self) -> bool:
        return self.header.decimal(_DIFFUSION_DIRECTIONS) > 0

    def is_magnitude(self, frame: Fields) -> bool:
        return frame.binary(_COMPONENT, "i2") == 0 and super().is_magnitude(frame)

    def tr(self) -> float:
        """The header's TR leaves out any pause between volumes."""
        pause = self.header.binary(_GROUP_DELAY, "f4")
        if self._is_multiphase and self.setting("DELACQ") != "Minimum":
            if "MPhVar" in self.setting("IOPT"):
                raise Refused(f"{self.title} has variable delays, so no TR. Use a fixed delay.")
            pause = float(self.setting("DELACQNOAV") or 0)
        return super().tr() + max(pause, 0)

    def slices(self) -> int:
        images = self.header.integer("ImagesInAcquisition")
        if not self.is_functional():  # interpolation makes more images than locations
            return images // self.echoes()
        if locations := self.header.binary(_LOCATIONS, "i2") or int(self.setting("NOSLC") or 0):
            return locations
        # Multiphase series count the images of all volumes, epiRT those of one.
        counts_all = "EPI" not in self.image_type and images % max(self.volumes(), 1) == 0
        return images // max(self.volumes(), 1) if counts_all else images

    def echoes(self) -> int:
        return max(self.header.binary(_ECHOES, "i2"), 1)

    def multiband(self) -> int:
        return max(self.header.integer(_HYPERBAND), int(self.setting("MBACCEL") or 0), 1)

    def number(self, frame: Fields) -> int:
        stated = frame.binary("TemporalPositionIndex", "u4")
        if stated := stated or frame.integer("TemporalPositionIdentifier"):
            return stated
        if not self.slices():
            raise Refused(f"{self.title} does not say how many slices it has. Export it unaltered.")
        return (frame.integer("InstanceNumber") - 1) // (self.slices() * self.echoes()) + 1

    def phase_is_positive(self) -> bool | None:
        order = self.header.text("RectilinearPhaseEncodeReordering")
        return {"LINEAR": False, "REVERSE_LINEAR": True}.get(order)

    def clocks(self, frame: Fields) -> list[float]:
        slices, bands = self.slices(), self.multiband()
        version = re.search(r"[A-Z]{2}(\d+)\.(\d)(?:_R(\d+))?", frame.text("SoftwareVersions"))
        release = tuple(int(part or 0) for part in version.groups()) if version else (0, 0, 0)
        order = "1" if self._is_multiphase else self.setting("SLICEORDER")
        if (
            not (order and 0 < slices <= MAX_SLICES)
            or self.is_3d
            or (bands > 1 and release < (26,))
        ):
            return [frame.decimal("TriggerTime", math.nan) / 1000]
        shots = math.ceil(slices / bands)
        if bands > 1 and release < (27, 0, 3):
            shots |= 1  # an odd count keeps neighbouring slices apart in time
        turns = slice_turns(shots, "ascending" if order == "0" else "interleaved")
        if bands > 1 and order != "0" and shots > 2 and shots % 2 == 0:
            turns[[-1, -3]] = turns[[-3, -1]]  # later releases do that with a swap
        # Images are numbered in the order in which the slices were prescribed.
        place = frame.binary("InStackPositionNumber", "u4") or frame.integer("InstanceNumber")
        return [turns[(place - 1) % slices % shots] * super().tr() / shots]
