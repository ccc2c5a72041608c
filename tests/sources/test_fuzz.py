"""Seeded damage to real files. VOXLOOP_FUZZ=50 runs fifty times as many cases."""

import json
import os
import random

import numpy as np
import pytest

from realtime.sources import ExportSettings
from realtime.sources.formats import read_file
from realtime.sources.pyneal import read_volume
from realtime.sources.slabs import Incomplete, Refused, Unwanted
from tests.sources.exports import SERIES, converted, copy, files, of_kind, write_nifti
from voxcore.wire import decode, encode

CASES = 40 * int(os.environ.get("VOXLOOP_FUZZ", "1"))
ODD = [b"nan ", b"inf ", b"-1", b"0 ", b"1e99", b"99999999", b"\\\\", b"\xff" * 4, b"\0" * 4]
READ_GROUPS = [0x08, 0x18, 0x19, 0x20, 0x21, 0x28, 0x43, 0x2001, 0x2005]
SAMPLES = [*SERIES, "nii", "nii.gz"]


def sample(data, name, folder):
    """Copies the files of about one volume, and returns them."""
    if name.startswith("nii"):
        write_nifti(folder / f"vol0.{name}", 0)
    else:
        copy(files(data, name)[: 2 if name == "realtime_dump" else 1], folder)
    return sorted(folder.iterdir())


def places(content):
    """Where values begin that the readers may use; anywhere in a header that is not DICOM."""
    if content[128:132] != b"DICM":
        return range(min(len(content), 352 if b"n+1" in content else 14_000))
    found = []
    for group in READ_GROUPS:
        start = 0
        while (start := content.find(group.to_bytes(2, "little"), start + 1)) > 0:
            if content[start + 4 : start + 6] in (b"DS", b"IS", b"US", b"UL", b"FD", b"SS", b"SL"):
                found.append(start + 8)
    return found


def damage(content, spots, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 3, 20])):
        at = rng.choice(spots) if rng.random() < 0.7 else rng.randrange(len(content))
        patch = rng.choice([*ODD, rng.randbytes(1), rng.randbytes(2)])
        room = max(int.from_bytes(content[at - 2 : at], "little"), 1)
        patch = patch[:room].ljust(room) if room < 20 else patch
        content[at : at + len(patch) + rng.choice([0] * 20 + [-1, 7])] = patch
    return bytes(content)


@pytest.mark.parametrize("name", SAMPLES)
def test_no_part_of_a_file_passes_for_the_whole(data, tmp_path, name):
    paths, rng = sample(data, name, tmp_path / "files"), random.Random(name)
    whole = read_file(paths[0], ExportSettings())[0]
    for path in paths:
        content = path.read_bytes()
        for size in [0, 1, 132, len(content) - 1, *rng.choices(range(len(content)), k=CASES)]:
            path.write_bytes(content[:size])
            try:
                slabs = read_file(paths[0], ExportSettings())
            except Incomplete:
                continue
            assert path.suffix == ".par"  # cut within its closing comment
            np.testing.assert_array_equal(slabs[0].voxels, whole.voxels)
        path.write_bytes(content)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_file_gives_sound_messages_or_none(data, tmp_path, name):
    path, rng = sample(data, name, tmp_path / "files")[0], random.Random(name)
    content = path.read_bytes()
    spots, refused = places(content), 0
    for _ in range(CASES):
        path.write_bytes(damage(content, spots, rng))
        try:
            read_file(path, ExportSettings())
        except (Incomplete, Unwanted, Refused):
            refused += 1
        for message in converted(path.parent):
            decode(encode(message))
    assert refused > 0


@pytest.mark.parametrize("name", ["dv24_realtime_export", "r5_phantom", "d13_2echo", "xa60_sms2"])
def test_damaged_files_do_not_stop_the_watching(data, export, watch, name):
    watching, rng = watch(), random.Random(name)
    originals = [path.read_bytes() for path in files(data, name)[:18]]
    spots = [places(content) for content in originals]
    for case in range(CASES * 3):
        which = case % len(originals)
        (export / str(case)).write_bytes(damage(originals[which], spots[which], rng))
        if case % 40 == 39:
            watching.run(0.05)
            for path in export.iterdir():
                path.unlink()
    copy(files(data, "b17_ax_int35"), export / "sound")
    sent = of_kind(watching.run(15), "volume")
    assert [volume.index for volume in sent if volume.voxels.shape == (64, 64, 35)] == [0, 1]
    for message in watching.messages:
        decode(encode(message))


def test_damaged_pyneal_message_is_refused_or_sound():
    rng, outcomes = random.Random(0), set()
    sound = {"volIdx": 0, "dtype": "int16", "shape": [2, 3, 4], "TR": "2"}
    sound["affine"] = json.dumps(np.eye(4).tolist())
    odd = [None, -1, 1e400, 10**30, "nan", "", "O", "f2", "(2,)i1", [], {}, [-1], [[1]], True]
    for _ in range(CASES * 20):
        frame = json.dumps(sound | {rng.choice(list(sound)): rng.choice(odd)}).encode()
        if rng.random() < 0.3:
            frame = damage(json.dumps(sound).encode(), range(99), rng)
        try:
            outcomes.add(read_volume([frame, bytes(48)], ExportSettings()).voxels.ndim)
        except Refused:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}
