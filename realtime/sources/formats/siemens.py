"""Siemens: mosaics and slices of the V series, enhanced and classic files of the X series."""

import math
import re
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from realtime.sources.formats.fields import Fields
from realtime.sources.formats.vendor import Vendor
from realtime.sources.settings import ExportSettings, slice_turns
from realtime.sources.slabs import Refused

_CSA_IMAGE_HEADERS = (0x0029_1010, 0x0029_1110, 0x0029_1210)  # its block varies
_MOSAIC_SLICES = 0x0019_100A
_MOSAIC_TIMES = 0x0019_1029
_TIME_AFTER_START = 0x0021_1104
_PHASE_POSITIVE = 0x0021_111C
_PRIVATE_IMAGE_TYPE = 0x0021_1175
_CSA_ENTRY = struct.Struct("<64si8xi4x")  # its name, and how many values and items it has
_CSA_ITEM = struct.Struct("<4xi8x")  # its length


class Siemens(Vendor):
    name = "Siemens"

    def __init__(self, header: Fields, content: bytes, settings: ExportSettings) -> None:
        super().__init__(header, content, settings)
        self.image_type |= set(header.words(_PRIVATE_IMAGE_TYPE))
        self.is_mosaic = "MOSAIC" in self.image_type
        start = content.find(b"### ASCCONV BEGIN")
        end = content.find(b"### ASCCONV END", start)
        self._protocol = content[start:end] if start >= 0 else b""
        number, volume = header.integer("SeriesNumber"), header.integer("AcquisitionNumber")
        # The interoperability export turns volume 2 of series 7 into series 7002.
        self._is_split = "MFSPLIT" in self.image_type or (
            "XA" in header.text("SoftwareVersions") and number > 1000 and number % 1000 == volume
        )
        self._series_number = (number - volume + 1) // 1000 or number if self._is_split else number
        self.title = f"Series {self._series_number}"

    def setting(self, name: str) -> float:
        """A number from the protocol's text, which leaves out those that are 0."""
        return _setting(self._protocol, name)

    def _csa(self, name: str) -> list[float]:
        """The numbers of one entry in the CSA image header. Parsing them all takes far longer."""
        # Names are padded with any old text, so the entry's type and closing mark must fit too.
        entry = rb"%b\0.{%d}[A-Z]{2}\0.{9}[M\xcd]\0\0\0" % (name.encode(), 67 - len(name))
        for content in map(self.header.raw, _CSA_IMAGE_HEADERS):
            if content[:4] == b"SV10" and (found := re.search(entry, content, re.DOTALL)):
                return _csa_numbers(content, found.start())
        return []

    def check_wanted(self, functional: bool) -> None:
        comments = self.header.text("ImageComments")
        if self.description.upper().endswith("SBREF") or "Single-band reference" in comments:
            raise self.unwanted("a single-band reference")
        corrected = "MOCO" in self.image_type or "MoCoSeries" in self.description
        if functional and corrected != self.settings.motion_corrected:
            raise self.unwanted(
                "the scanner's motion-corrected copy. If the raw series is not exported too, "
                "turn MoCo off or give --motion-corrected"
                if corrected
                else "not motion-corrected, and --motion-corrected was given"
            )
        if not (functional and corrected):
            super().check_wanted(functional)

    def is_functional(self) -> bool:
        return self.is_mosaic or super().is_functional()

    def key(self) -> str:
        if not self._is_split:
            return super().key()
        header = self.header
        related = header.items("RelatedSeriesSequence")
        original = related[0].text("SeriesInstanceUID") if related else ""
        return "|".join(
            (header.text("StudyInstanceUID"), original or header.text("SeriesTime"), self.title)
        )

    def slices(self) -> int:
        slabs = int(self.setting("sSliceArray.lSize"))
        return slabs * int(self.setting("sKSpace.lImagesPerSlab")) if self.is_3d else slabs

    def echoes(self) -> int:
        return int(self.setting("lContrasts"))

    def volumes(self) -> int:
        return int(self.setting("lRepetitions")) + 1 if self._protocol else super().volumes()

    def tr(self) -> float:
        return super().tr() or self.setting("alTR[0]") / 1e6

    def multiband(self) -> int:
        # The CMRR sequence states its factor only in the comment.
        stated = re.search(r"\bMB(\d\d?)\b", self.header.text("ImageComments"))
        factor = int(stated[1] if stated else self.setting("sSliceAcceleration.lMultiBandFactor"))
        return max(factor, 1)

    def number(self, frame: Fields) -> int:
        if number := max(super().number(frame), frame.integer("AcquisitionNumber")):
            return number
        files = max(self.echoes(), 1) * (1 if self.is_mosaic else max(self.slices(), 1))
        return (frame.integer("InstanceNumber") - 1) // files + 1

    def clocks(self, frame: Fields) -> list[float]:
        return [frame.decimal(_TIME_AFTER_START, math.nan), *super().clocks(frame)]

    def phase_is_positive(self) -> bool | None:
        stated = self.header.decimals(_PHASE_POSITIVE)
        stated = stated or self._csa("PhaseEncodingDirectionPositive")
        return bool(stated[0]) if stated else None

    def sidecar(self) -> dict[str, Any]:
        return super().sidecar() | {"SeriesNumber": self._series_number}

    def slice_direction(self, normal: np.ndarray) -> np.ndarray:
        return _standard_direction(normal) if self.is_mosaic else normal

    def tiles(self) -> int:
        """How many slices a mosaic holds; 0 if no private header is left to tell."""
        stated = self._csa("NumberOfImagesInMosaic")
        return (
            int(stated[0]) if stated else self.header.binary(_MOSAIC_SLICES, "u2") or self.slices()
        )

    def tile_direction(self, normal: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """The way (LPS) from a mosaic's first tile, which has this centre, to its second."""
        if len(stated := self._csa("SliceNormalVector")) == 3:
            return normal * np.sign(normal @ stated)
        if (slices := int(self.setting("sSliceArray.lSize"))) > 1:
            position = "sSliceArray.asSlice[{}].sPosition.d{}"
            ends = [
                [self.setting(position.format(end, axis)) for axis in ("Sag", "Cor", "Tra")]
                for end in (0, slices - 1)
            ]
            near, far = sorted((ends - centre) @ normal, key=abs)
            if abs(near) < abs(far) / 4:
                return normal * np.sign(far)
        if self.settings.mosaic_order is None:
            raise Refused(
                f"{self.title} is a mosaic without Siemens' private header, so its slice order is "
                "unknown and a guess could mirror the brain. Export without anonymising, or give "
                "--mosaic-order standard (the protocol's image numbering is R>>L, A>>P, F>>H) or "
                "reversed."
            )
        return _standard_direction(normal) * (1 if self.settings.mosaic_order == "standard" else -1)

    def tile_times(self, tiles: int, ascending: bool) -> np.ndarray | None:
        """Seconds at which each tile was acquired."""
        for stated in (
            self._csa("MosaicRefAcqTimes"),
            self.header.array(_MOSAIC_TIMES, "f8"),
        ):
            if len(stated) >= tiles:
                return np.array(stated[:tiles], float) / 1000
        mode = self.setting("sSliceArray.ucMode")
        if self.is_3d or self.multiband() > 1 or mode not in (1, 2, 4):
            return None
        turns = slice_turns(tiles, "interleaved" if mode == 4 else "ascending")
        if mode == 4 and tiles % 2 == 0:  # with an even count, Siemens starts at the second slice
            turns = (turns + tiles // 2) % tiles
        times = turns * (self.tr() - self.setting("lDelayTimeInTR") / 1e6) / tiles
        return times if ascending == (mode != 2) else times[::-1]


@lru_cache(maxsize=64)  # every file of a series has the same protocol
def _setting(protocol: bytes, name: str) -> float:
    found = re.search(rb"\n%b\s*=\s*(0x\w+|[-\d.e]+)" % re.escape(name).encode(), protocol)
    if found is None:
        return 0
    return int(found[1], 16) if found[1].startswith(b"0x") else float(found[1])


def _csa_numbers(content: bytes, at: int) -> list[float]:
    _, values, items = _CSA_ENTRY.unpack_from(content, at)
    at += _CSA_ENTRY.size
    numbers = []
    for _ in range(min(values or items, items)):
        (length,) = _CSA_ITEM.unpack_from(content, at)
        if length <= 0:  # the rest are padding
            break
        at += _CSA_ITEM.size
        numbers.append(float(content[at : at + length].partition(b"\0")[0]))
        at += length + -length % 4
    return numbers


def _standard_direction(normal: np.ndarray) -> np.ndarray:
    """Siemens numbers slices towards the left, the back or the top of the head."""
    return normal * np.sign(normal[np.argmax(np.abs(normal))])
