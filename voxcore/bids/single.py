"""One run given by its file, inside a BIDS folder or not."""

from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

from voxcore.bids.dataset import _name, _run, _space
from voxcore.bids.images import _reading, open_image
from voxcore.bids.layout import Entities, File, Layout
from voxcore.bids.run import Run
from voxcore.errors import UserError

UNNAMED = {"sub": "unknown", "task": "unknown"}


class _Around(Layout):
    """A BIDS folder, in which the files beside one image count wherever it lies."""

    def __init__(self, path: Path) -> None:
        homes = (up.parent for up in path.parents[1:3] if up.name.startswith("sub-"))
        super().__init__(next(homes, path.parent))
        self._path = path

    def inherited(self, entities: Entities, *endings: str) -> list[Path]:
        folder, stem = self._path.parent, self._path.name.removesuffix(".gz").removesuffix(".nii")
        beside = [
            file.path
            for file in sorted(self.listing(folder), key=lambda file: len(file.entities))
            if file.ending in endings
            and file.entities.items() <= entities.items()
            and (file.entities or file.path.name == file.ending)
        ]
        if "sub" not in File.parse(self._path).entities:
            names = {
                "bold.json": f"{stem}.json",
                "events.tsv": f"{stem.removesuffix('_bold')}_events.tsv",
            }
            beside += [folder / names[ending] for ending in endings if ending in names]
        found = [*super().inherited(entities, *endings), *beside]
        return [path for path in dict.fromkeys(found) if path.is_file()]


def open_run(path: Path) -> Run:
    """The run in a NIfTI file, with its other echoes. A name that isn't BIDS's is `UNNAMED`."""
    path = path.absolute()
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give a run's .nii or .nii.gz file.")
    layout, own = _Around(path), File.parse(path)
    files = [File(path, UNNAMED | own.entities, own.ending)]
    if "echo" in own.entities:
        files = [
            File(file.path, UNNAMED | file.entities, file.ending)
            for file in layout.listing(path.parent)
            if file.ending == own.ending
            and "echo" in file.entities
            and file.entities | {"echo": own.entities["echo"]} == own.entities
        ]
    raw = layout.source() if _space(own) else None
    return _run(_name(files[0]), files, layout, raw, [])


def stream_volumes(path: Path) -> Iterator[np.ndarray]:
    """Each volume of a 4D file in turn: as stored, or as float32 if the file is scaled."""
    stored = open_image(path).dataobj
    assert isinstance(stored, nib.arrayproxy.ArrayProxy)
    shape, size = stored.shape[:3], int(np.prod(stored.shape[:3])) * stored.dtype.itemsize
    with _reading(path), igzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        file.read(stored.offset)
        for index in range(stored.shape[3]):
            if len(content := file.read(size)) < size:
                raise EOFError(f"it ends within volume {index}")
            volume = np.frombuffer(content, stored.dtype).reshape(shape, order="F")
            if (stored.slope, stored.inter) != (1, 0) or stored.dtype.itemsize > 4:
                volume = volume.astype(np.float32) * np.float32(stored.slope)
                volume += np.float32(stored.inter)
            yield volume
