"""DICOM files: classic, enhanced and mosaic, laid out as dcm2niix lays them out."""

import math
from collections import defaultdict
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import UID, ImplicitVRLittleEndian

from realtime.sources.formats.fields import Fields, Key
from realtime.sources.formats.ge import GeneralElectric
from realtime.sources.formats.philips import Philips
from realtime.sources.formats.siemens import Siemens
from realtime.sources.formats.vendor import Vendor
from realtime.sources.settings import ExportSettings
from realtime.sources.slabs import MAX_SLICES, Incomplete, Refused, Scan, Slab, Unwanted

_VENDORS = {"SIEMENS": Siemens, "GE": GeneralElectric, "PHILIPS": Philips}
_MR_IMAGES = ("1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1")
_LEGACY_ENHANCED_MR = "1.2.840.10008.5.1.4.1.1.4.4"
_LPS_TO_RAS = np.array([-1.0, -1.0, 1.0])
# An enhanced file's functional groups. Later ones win: Philips' repeats public attributes, altered.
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


def recognises(head: bytes, path: Path) -> bool:
    # Some network exports leave out the preamble and start at group 0002 or 0008.
    return head[128:132] == b"DICM" or (
        head[:2] in (b"\2\0", b"\10\0") and b"1.2.840.10008" in head
    )


def read(content: bytes, path: Path, settings: ExportSettings) -> list[Slab]:
    top = Fields.parse(content)
    kind = top.text("SOPClassUID") or top.text("MediaStorageSOPClassUID")
    if not top.raw("PixelData"):
        is_image = any(image.startswith(kind) for image in (*_MR_IMAGES, _LEGACY_ENHANCED_MR))
        raise Incomplete if is_image else Unwanted
    if top.text("Modality") not in ("MR", "") or top.binary("SamplesPerPixel", "u2") > 1:
        raise Unwanted
    frames = _frames(top)
    maker = top.text("Manufacturer").upper().partition(" ")[0]
    maker = maker or ("SIEMENS" if "MOSAIC" in top.words("ImageType") else "")
    vendor = _VENDORS.get(maker, Vendor)(frames[0], content, settings)
    scan = vendor.scan()
    pixels = _pixels(content, top, len(frames), vendor.title)

    members = defaultdict(list)
    for index, frame in enumerate(frames):
        if vendor.is_magnitude(frame):
            time = frame.binary("EffectiveEchoTime", "f8") or frame.decimal("EchoTime")
            number = 1 if scan.anatomical else vendor.number(frame)
            members[number, frame.integer("EchoNumbers") or 1, round(time / 1000, 6)].append(index)
    if not members:
        raise Unwanted(f"{vendor.title}: its phase images are passed over.")

    slabs = []
    for (number, echo, echo_time), chosen in members.items():
        images = _scaled(pixels[chosen], [vendor.scaling(frames[index]) for index in chosen])
        if isinstance(vendor, Siemens) and vendor.is_mosaic:
            slab = _mosaic(vendor, scan, images[0])
        else:
            corners = [frames[index].decimals("ImagePositionPatient") for index in chosen]
            clocks = np.array([vendor.clocks(frames[index]) for index in chosen]).T
            slab = _slab(vendor, scan, images, _axes(vendor), _points(vendor, corners), clocks)
        slabs.append(replace(slab, number=number, echo=echo, echo_time=echo_time))
    return slabs


def _frames(top: Fields) -> list[Fields]:
    """The attributes that hold for each frame."""

    def with_groups(outer: Fields, item: Fields) -> Fields:
        return outer.overlaid(group for key in _GROUPS for group in item.items(key)[:1])

    shared = top
    for item in top.items("SharedFunctionalGroupsSequence")[:1]:
        shared = with_groups(top, item)
    items = top.items("PerFrameFunctionalGroupsSequence")
    return [with_groups(shared, item) for item in items] or [top]


def _pixels(content: bytes, top: Fields, frames: int, title: str) -> np.ndarray:
    """Stored values, (frame, row, column)."""
    shape = (frames, top.binary("Rows", "u2"), top.binary("Columns", "u2"))
    syntax = UID(top.text("TransferSyntaxUID") or ImplicitVRLittleEndian)
    if syntax.is_transfer_syntax and syntax.is_compressed:
        if math.prod(shape) > 1 << 28:
            raise Incomplete
        if not pydicom.pixels.get_decoder(syntax).is_available:
            raise Refused(f"{title} is compressed. Export it plain, or: pip install python-gdcm")
        return pydicom.dcmread(BytesIO(content), force=True).pixel_array.reshape(shape)
    if max(top.integer("NumberOfFrames"), 1) != frames:
        raise Refused(f"{title} does not give each frame's position. Export it as enhanced DICOM.")
    size = top.binary("BitsAllocated", "u2") // 8
    values = top.array("PixelData", f"{'ui'[top.binary('PixelRepresentation', 'u2')]}{size}")
    if values.size < math.prod(shape):
        raise Incomplete
    values = values[: math.prod(shape)].astype(values.dtype.newbyteorder("="), copy=False)
    fits_int16 = size == 2 and 0 < top.binary("BitsStored", "u2") < 16
    return (values.view(np.int16) if fits_int16 else values).reshape(shape)


def _scaled(images: np.ndarray, scalings: list[tuple[float, float]]) -> np.ndarray:
    if set(scalings) == {(1, 0)}:
        return images
    slopes, intercepts = np.array(scalings).T[..., None, None]
    if not np.abs(scalings).max() < 1e20:
        raise Incomplete
    return (images * slopes + intercepts).astype(np.float32)


def _points(vendor: Vendor, rows: list[list[float]]) -> np.ndarray:
    if {len(row) for row in rows} != {3}:
        raise Refused(f"{vendor.title} gives no slice position, and it is never guessed.")
    return np.array(rows)


def _axes(vendor: Vendor) -> np.ndarray:
    """Rows are the steps (LPS mm) to the next column, the next row and the next slice."""
    header = vendor.header
    cosines, spacing = header.decimals("ImageOrientationPatient"), header.decimals("PixelSpacing")
    if len(cosines) == 6 and len(spacing) == 2 and min(spacing) > 0:
        (a, b, c), (d, e, f) = across, down = cosines[:3], cosines[3:]
        normal = np.array([b * f - c * e, c * d - a * f, a * e - b * d])
        gap = abs(header.decimal("SpacingBetweenSlices") or header.decimal("SliceThickness"))
        if abs(normal @ normal - 1) < 0.01:
            directions = np.array([across, down, vendor.slice_direction(normal)])
            return directions * [[spacing[1]], [spacing[0]], [gap or 1]]
    raise Refused(
        f"{vendor.title} gives no valid orientation, and left and right are never guessed."
    )


def _slab(
    vendor: Vendor,
    scan: Scan,
    images: np.ndarray,
    axes: np.ndarray,
    corners: np.ndarray,
    clocks: np.ndarray | None,
) -> Slab:
    """From DICOM's (slice, row, column) in LPS to NIfTI's order, where rows run upwards."""
    positions = (corners + axes[1] * (images.shape[1] - 1)) * _LPS_TO_RAS
    steps = axes * _LPS_TO_RAS * [[1], [-1], [1]]
    clocks = None if vendor.is_3d else clocks
    return Slab(scan, 1, images[:, ::-1].T, steps.T, positions, clocks)


def _mosaic(vendor: Siemens, scan: Scan, image: np.ndarray) -> Slab:
    header, axes = vendor.header, _axes(vendor)
    if not (header.decimal("SpacingBetweenSlices") or header.decimal("SliceThickness")):
        raise Refused(f"{vendor.title} gives no distance between slices. Export it unaltered.")
    count = vendor.tiles()
    if count:
        side = math.isqrt(count - 1) + 1
    else:
        side = max(image.shape) // max(header.array("AcquisitionMatrix", "u2").tolist())
    if side**2 > 2 * MAX_SLICES:
        raise Incomplete
    rows, columns = image.shape[0] // side, image.shape[1] // side
    tiles = image.reshape(side, rows, side, columns).swapaxes(1, 2).reshape(-1, rows, columns)
    count = count or int(np.flatnonzero(tiles.any(axis=(1, 2)))[-1]) + 1
    if vendor.is_3d or count > (scan.slices or count):
        scan = replace(scan, slices=count)

    # The stated corner is that of one huge slice with the same centre as the first tile.
    corner = _points(vendor, [header.decimals("ImagePositionPatient")])[0]
    corner += (image.shape[1] - columns) / 2 * axes[0] + (image.shape[0] - rows) / 2 * axes[1]
    gap = np.linalg.norm(axes[2])
    step = vendor.tile_direction(axes[2] / gap, corner) * gap
    times = vendor.tile_times(count, ascending=step @ axes[2] > 0)
    corners = corner + np.outer(np.arange(count), step)
    return _slab(vendor, scan, tiles[:count], axes, corners, None if times is None else times[None])
