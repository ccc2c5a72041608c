"""Yes-or-no questions: the bundled bank, and users' own."""

import csv
import tomllib
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tasks.stimuli import keyword, stable_name
from voxcore.errors import UserError
from voxcore.tables import read_table

MAX_CHARACTERS = 200
_HERE = Path(__file__).parent
_ANSWERS = dict.fromkeys(("yes", "y", "true", "1", "是"), "yes") | dict.fromkeys(
    ("no", "n", "false", "0", "否"), "no"
)


@dataclass(frozen=True)
class Question:
    """`answer` is None where only the participant knows it; `repeats` where the design decides."""

    id: str
    text: str
    answer: str | None
    repeats: int | None = None


@cache
def wording(language: str) -> dict[str, str]:
    """The cues, prompts and instructions of the honesty tasks."""
    return tomllib.loads((_HERE / "wording.toml").read_text(encoding="utf-8"))[language]


@cache
def bundled_questions(bank: str, language: str) -> tuple[Question, ...]:
    """The `questions` or `training` bank. Each four cross two subjects with two predicates, so
    the yes and the no questions are made of exactly the same words."""
    with (_HERE / f"{bank}.tsv").open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return tuple(Question(row["id"], row[language], row["answer"]) for row in rows)


def read_questions(path: Path) -> tuple[Question, ...]:
    """A table with the column `question`, and optionally `answer`, `id` and `repeats`."""
    if not path.is_file():
        raise UserError(f"there is no question table at {path}.")
    table = read_table(path, required=("question",), optional=("answer", "id", "repeats"))
    questions = []
    lines_seen: dict[tuple[str, str], int] = {}
    for line, row in table.fillna("").to_dict("index").items():
        where, text = f"{path}, line {line}", " ".join(row["question"].split())
        answer, repeats = keyword(row.get("answer", "")), row.get("repeats", "")
        if not text:
            raise UserError(f"{where}: the question is empty. Write one, or delete the row.")
        if len(text) > MAX_CHARACTERS:
            raise UserError(f"{where}: a question may have at most {MAX_CHARACTERS} characters.")
        if answer and answer not in _ANSWERS:
            raise UserError(f"{where}: the answer is '{answer}'. Write yes or no, or leave it out.")
        count = repeats.removesuffix(".0")
        if repeats and not (count.isdecimal() and 1 <= int(count) <= 100):
            raise UserError(f"{where}: repeats is '{repeats}'. Write a whole number, 1 to 100.")
        # An id made from the text survives sorting the table between questionnaire and scan.
        name = stable_name(row.get("id", "")) or f"q{zlib.crc32(text.encode()):08x}"
        for key in (("question", text.lower()), ("id", name)):
            if lines_seen.setdefault(key, line) != line:
                raise UserError(
                    f"{where} has the same {key[0]} as line {lines_seen[key]}. List a question "
                    "once, and use the repeats column to show it more often."
                )
        questions.append(Question(name, text, _ANSWERS.get(answer), int(count) if count else None))
    return tuple(sorted(questions, key=lambda question: question.id))


def read_answers(path: Path) -> dict[str, str]:
    """A filled-in questionnaire: a table of `question_id` and `response`, as the task writes it."""
    if not path.is_file():
        raise UserError(f"there is no table of answers at {path}.")
    table = read_table(path, required=("question_id", "response")).dropna(subset="response")
    answers = {}
    for line, row in table.fillna("").to_dict("index").items():
        if (response := keyword(row["response"])) not in _ANSWERS:
            raise UserError(
                f"{path}, line {line}: the response is '{row['response']}', not yes or no."
            )
        answers[stable_name(row["question_id"])] = _ANSWERS[response]
    return answers
