"""Whose scan is whose. The scanner's side knows a person only by a keyed hash."""

import hashlib
from itertools import count
from pathlib import Path

import numpy as np

from realtime.recording.journal import Notes
from voxcore.bids.names import RunName, person_folder
from voxcore.bids.write import write_nifti
from voxcore.wire import Anatomy


class People:
    """Files each T1 under its participant, moving it there when a task first names them."""

    def __init__(self, root: Path, state: Path, subject: str | None, session: str | None) -> None:
        self._root = root
        self._default = subject, session
        self._notes = Notes(state / "people.json")

    def labels(self, person: str | None) -> tuple[str, str | None]:
        """The subject and session under which to record a person's unnamed series."""
        if known := self._notes.get(f"person {person}"):
            return known[0], known[1]
        code = hashlib.sha256(person.encode()).hexdigest()[:6] if person else ""
        return self._default[0] or f"unknown{code}", self._default[1]

    def introduce(self, person: str | None, name: RunName) -> None:
        if person is None or self._notes.get(f"person {person}") == [name.subject, name.session]:
            return
        self._notes.keep(**{f"person {person}": [name.subject, name.session]})
        for file in self._notes.get(f"unplaced {person}", []):
            if (old := self._root / file).exists():
                new = self._free_path(name.subject, name.session)
                new.parent.mkdir(parents=True, exist_ok=True)
                old.rename(new)
                remove_empty_folders(self._root, old.parent)
        self._notes.keep(**{f"unplaced {person}": []})

    def record(self, anatomy: Anatomy) -> None:
        if f"anatomy {anatomy.stream}" in self._notes:
            return
        labels = (
            (anatomy.subject, anatomy.session) if anatomy.subject else self.labels(anatomy.person)
        )
        path, voxels = self._free_path(*labels), anatomy.voxels
        write_nifti(path, [voxels], voxels.shape, voxels.dtype, np.array(anatomy.affine), sync=True)
        notes: dict[str, object] = {f"anatomy {anatomy.stream}": True}
        if labels[0].startswith("unknown"):
            key = f"unplaced {anatomy.person}"
            notes[key] = [*self._notes.get(key, []), path.relative_to(self._root).as_posix()]
        self._notes.keep(**notes)

    def _free_path(self, subject: str, session: str | None) -> Path:
        folder = person_folder(self._root, subject, session)
        stem = "_".join(folder.relative_to(self._root).parts)
        names = (f"{stem}{f'_run-{k:02d}' if k > 1 else ''}_T1w.nii.gz" for k in count(1))
        return next(path for name in names if not (path := folder / "anat" / name).exists())


def remove_empty_folders(root: Path, folder: Path) -> None:
    while folder != root and folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent
