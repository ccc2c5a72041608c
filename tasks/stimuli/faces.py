"""The user's face photographs, and drawn placeholders for rehearsals."""

from dataclasses import dataclass
from pathlib import Path

from tasks.stimuli import keyword, stable_name
from voxcore.errors import UserError
from voxcore.tables import read_table

PLACEHOLDER = "placeholder-"
_TABLES = {".tsv", ".csv"}
_GENDERS = dict.fromkeys(("female", "f", "woman"), "female") | dict.fromkeys(
    ("male", "m", "man"), "male"
)


@dataclass(frozen=True)
class Face:
    """`source` is the path of an image, or the identity of a placeholder."""

    identity: str
    source: str
    gender: str | None


def placeholder_faces(count: int) -> list[Face]:
    """Stand-ins for rehearsal. Odd numbers are drawn as women and even ones as men."""
    names = (f"{PLACEHOLDER}{number:03d}" for number in range(1, count + 1))
    return [Face(name, name, ("female", "male")[place % 2]) for place, name in enumerate(names)]


def _find_table(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"there is no folder of faces at {path}.")
    tables = [file for file in sorted(path.iterdir()) if file.suffix.lower() in _TABLES]
    tables = [table for table in tables if table.stem.lower() == "faces"] or tables
    if len(tables) != 1:
        raise UserError(
            f"{path} must hold one table of faces, such as faces.tsv, with the columns file, "
            f"gender and identity; it has {len(tables)}. You can also name the table itself."
        )
    return tables[0]


def _find_image(folder: Path, name: str) -> Path | None:
    """The file that a table names, matched as Windows would: either slash, any letter case."""
    path = folder / name.replace("\\", "/")
    if path.is_file():
        return path
    wanted = path.as_posix().lower()
    return next((file for file in folder.rglob("*") if file.as_posix().lower() == wanted), None)


def read_faces(path: Path, need_gender: bool = False) -> list[Face]:
    """The faces in a table (or a folder's table) of `file`, `gender` and `identity`.

    They are sorted by identity, so the order of the table's rows changes no schedule.
    """
    path = _find_table(path)
    required = ("file", "gender") if need_gender else ("file",)
    table = read_table(path, required, optional=("gender", "identity"))
    faces = []
    lines_seen: dict[tuple[str, str], int] = {}
    for line, row in table.fillna("").to_dict("index").items():
        where, gender = f"{path}, line {line}", keyword(row.get("gender", ""))
        image = _find_image(path.parent, row["file"]) if row["file"] else None
        if image is None:
            raise UserError(f"{where}: there is no image '{row['file']}' in {path.parent}.")
        if need_gender and gender not in _GENDERS:
            raise UserError(f"{where}: gender is '{gender}'. This task needs male or female.")
        identity = stable_name(row.get("identity") or image.stem)
        for key in (("identity", identity), ("file", str(image))):
            if lines_seen.setdefault(key, line) != line:
                raise UserError(
                    f"{where} has the same {key[0]} as line {lines_seen[key]}. A person may "
                    "appear only once, or a new face could be one already studied."
                )
        faces.append(Face(identity, str(image), _GENDERS.get(gender, gender or None)))
    return sorted(faces, key=lambda face: face.identity)
