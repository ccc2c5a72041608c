"""What the DICOM standard says about a scan. Each vendor's class adds its private attributes."""

import math
import re
from typing import Any

import numpy as np

from realtime.sources.formats.fields import Fields
from realtime.sources.settings import ExportSettings
from realtime.sources.slabs import Refused, Scan, Unwanted, person_of
from voxcore.wire.messages import MAX_VOLUMES

LOCALISER = re.compile(r"locali[sz]er|scout|survey|smartbrain|3.?plane", re.IGNORECASE)
T1_NAME = re.compile(r"(?<![a-z])t1(?!\d)|mp.?rage|bravo|spgr", re.IGNORECASE)
_NOT_MAGNITUDE = {"P", "R", "I", "PHASE", "REAL", "IMAGINARY", "PHASE MAP"}
SHORTEST_3D_TR = 0.25  # seconds; less is the time between excitations, not between volumes
_NOT_BOLD = {"DIFFUSION", "ASL", "PERFUSION", "ADC"}


class Vendor:
    """Describes one file. `header` shows its first frame, if it has several."""

    name: str | None = None

    def __init__(self, header: Fields, content: bytes, settings: ExportSettings) -> None:
        self.header = header
        self.settings = settings
        self.title = f"Series {header.integer('SeriesNumber')}"
        self.description = header.text("SeriesDescription") or header.text("ProtocolName")
        self.image_type = set(header.words("ImageType"))
        self.is_3d = header.text("MRAcquisitionType") == "3D"

    def scan(self) -> Scan:
        """Raises `Unwanted` unless this is a functional run or a T1."""
        header = self.header
        functional = self.is_functional()
        # A functional localiser is a run like any other, whatever its name.
        if "LOCALIZER" in self.image_type or (
            not functional and LOCALISER.search(self.description)
        ):
            raise self.unwanted("a localiser")
        if self.image_type & _NOT_BOLD or self.is_diffusion():
            raise self.unwanted("a diffusion or perfusion scan")
        self.check_wanted(functional)
        if not functional and not self.is_t1():
            raise self.unwanted("neither a functional run nor a 3D T1")
        person = person_of(
            *map(header.text, ("PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID"))
        )
        per_partition = self.is_3d and self.tr() < SHORTEST_3D_TR
        tr = (not per_partition and self.tr()) or self.settings.tr
        if functional and not tr:
            raise Refused(
                f"{self.title} gives no time between volumes. State it with --tr SECONDS."
            )
        return Scan(
            key=f"{self.key()}|{person}",
            title=self.title,
            tr=round(tr or 0, 6),
            slices=self.slices() or None,
            echoes=(self.echoes() or 1) if functional else 1,
            volumes=self.volumes() if 0 < self.volumes() <= MAX_VOLUMES else None,
            multiband=self.multiband(),
            anatomical=not functional,
            raw=not self.settings.motion_corrected,
            person=person,
            sidecar={key: value for key, value in self.sidecar().items() if value},
        )

    def unwanted(self, what: str) -> Unwanted:
        return Unwanted(f"{self.title} is passed over: it is {what}.")

    def check_wanted(self, functional: bool) -> None:
        if "DERIVED" in self.image_type:
            raise self.unwanted("derived from another series")

    def is_functional(self) -> bool:
        return (
            "EP" in self.header.words("ScanningSequence")
            or self.header.text("EchoPlanarPulseSequence") == "YES"
            or bool(self.image_type & {"FMRI", "EPI"})
        )

    def is_diffusion(self) -> bool:
        return self.header.text("AcquisitionContrast") == "DIFFUSION"

    def is_t1(self) -> bool:
        sequence = self.header.words("ScanningSequence")
        prepared = "IR" in sequence or "MP" in self.header.words("SequenceVariant")
        return self.is_3d and (
            bool(T1_NAME.search(self.description))
            or self.header.text("AcquisitionContrast") == "T1"
            or ("GR" in sequence and prepared)
        )

    def is_magnitude(self, frame: Fields) -> bool:
        component = frame.text("ComplexImageComponent")
        return component not in _NOT_MAGNITUDE and not self.image_type & _NOT_MAGNITUDE

    def key(self) -> str:
        """What the files of one run share, and no others."""
        keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber")
        return "|".join(map(self.header.text, keywords))

    def tr(self) -> float:
        return self.header.decimal("RepetitionTime") / 1000

    def slices(self) -> int:
        """How many slices a whole volume has; like the other counts, 0 if unknown."""
        return 0

    def echoes(self) -> int:
        return 0

    def volumes(self) -> int:
        return self.header.integer("NumberOfTemporalPositions")

    def multiband(self) -> int:
        return 1

    def number(self, frame: Fields) -> int:
        """Which volume a frame belongs to, from 1."""
        return (
            frame.binary("TemporalPositionIndex", "u4")
            or frame.integer("TemporalPositionIdentifier")
            or frame.integer("AcquisitionNumber")
        )

    def clocks(self, frame: Fields) -> list[float]:
        """When a frame was acquired, in seconds, by each clock that may tell; NaN if silent."""
        stamp = frame.text("FrameAcquisitionDateTime")[8:] or frame.text("AcquisitionTime")
        if time := re.match(r"(\d\d):?(\d\d):?(\d\d(\.\d+)?)", stamp):
            return [int(time[1]) * 3600 + int(time[2]) * 60 + float(time[3])]
        return [math.nan]

    def scaling(self, frame: Fields) -> tuple[float, float]:
        """The slope and intercept that turn stored values into signal."""
        return frame.decimal("RescaleSlope") or 1.0, frame.decimal("RescaleIntercept")

    def phase_is_positive(self) -> bool | None:
        """Whether phase encoding runs along increasing rows or columns."""
        return None

    def slice_direction(self, normal: np.ndarray) -> np.ndarray:
        """The way (LPS) in which slices are stored, given row direction × column direction."""
        return normal

    def sidecar(self) -> dict[str, Any]:
        """BIDS fields. No free text is among them, as a name may have been typed into any."""
        axis = self.header.text("InPlanePhaseEncodingDirection")[:3]
        directions = {"ROW": ("i-", "i"), "COL": ("j", "j-")}  # rows are stored last first
        positive = self.phase_is_positive()
        return {
            "Manufacturer": self.name,
            "SeriesNumber": self.header.integer("SeriesNumber"),
            "MagneticFieldStrength": _within(self.header.decimal("MagneticFieldStrength"), 30),
            "FlipAngle": _within(self.header.decimal("FlipAngle"), 360),
            "MultibandAccelerationFactor": self.multiband() if self.multiband() > 1 else None,
            "PhaseEncodingDirection": (
                directions[axis][positive] if axis in directions and positive is not None else None
            ),
        }


def _within(value: float, limit: float) -> float | None:
    return value if 0 < value <= limit else None
