"""Parsing a DICOM file into the attributes that hold for each of its frames."""

import re
import struct
from io import BytesIO

import pydicom
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_sequence_item
from pydicom.tag import Tag

from realtime.sources.formats.fields import Fields, Key

# Later groups win. Philips' private one repeats public attributes with other values.
_GROUPS: tuple[Key, ...] = (
    0x2005_140F,  # Philips
    0x0021_11FE,  # Siemens
    "PlanePositionSequence",
    "FrameContentSequence",
    "MREchoSequence",
    "MRImageFrameTypeSequence",
    "PixelValueTransformationSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "MRTimingAndRelatedParametersSequence",
    "MRFOVGeometrySequence",
)
# All that is read of any frame but the first, with its type.
_VARYING = {
    Tag(keyword_dict.get(key, key)): vr  # type: ignore[call-overload]
    for key, vr in {
        "ImagePositionPatient": "DS",
        "TemporalPositionIndex": "UL",
        "FrameAcquisitionDateTime": "DT",
        "EffectiveEchoTime": "FD",
        "EchoNumbers": "IS",
        "ComplexImageComponent": "CS",
        "RescaleSlope": "DS",
        "RescaleIntercept": "DS",
        0x0021_1104: "DS",
    }.items()
}
_PER_FRAME = b"\x00\x52\x30\x92SQ\0\0"
_PIXELS = b"\xe0\x7f\x10\x00OW\0\0"


def parse(content: bytes) -> tuple[pydicom.Dataset, Fields, list[Fields]]:
    """The data set, its own attributes, and those of each frame."""
    if (parsed := _parse_siemens_enhanced(content)) is not None:
        return parsed
    dataset, top, shared = _parse_top(content)
    items = top.items("PerFrameFunctionalGroupsSequence")
    return dataset, top, [shared.groups(item, _GROUPS) for item in items] or [top]


def _parse_top(content: bytes) -> tuple[pydicom.Dataset, Fields, Fields]:
    dataset = pydicom.dcmread(BytesIO(content), force=True)
    top = Fields([dataset.file_meta, dataset])
    shared = top.items("SharedFunctionalGroupsSequence")
    return dataset, top, top.groups(shared[0], _GROUPS) if shared else top


def _parse_siemens_enhanced(content: bytes) -> tuple[pydicom.Dataset, Fields, list[Fields]] | None:
    """A short cut, as parsing every frame's nested groups takes longer than decoding the volume.

    Only the first frame is parsed, and the few attributes that vary are searched for. Unless each
    occurs exactly once a frame, or never, this gives up.
    """
    if b"Siemens" not in content[:4096].title() or (start := content.find(_PER_FRAME)) < 0:
        return None
    if (end := content.find(_PIXELS, start)) < 0:
        return None
    dataset, top, shared = _parse_top(content[:start] + content[end:])
    count, groups = top.integer("NumberOfFrames"), content[start + 12 : end]
    item = read_sequence_item(BytesIO(groups), False, True, "latin_1")
    if item is None or not 0 < count < len(groups):
        return None
    first = shared.groups(item, _GROUPS)
    varying: list[dict[int, RawDataElement]] = [{} for _ in range(count)]
    for tag, vr in _VARYING.items():
        opening = re.escape(struct.pack("<HH", tag.group, tag.element) + vr.encode())
        found = list(re.finditer(opening + b"(..)", groups, re.DOTALL))
        if len(found) != count and (found or first.raw(int(tag)) != shared.raw(int(tag))):
            return None
        for elements, match in zip(varying, found, strict=False):
            length = int.from_bytes(match[1], "little")
            value = groups[match.end() : match.end() + length]
            elements[int(tag)] = RawDataElement(tag, vr, length, value, 0, False, True)
    return dataset, top, [Fields([elements], first) for elements in varying]
