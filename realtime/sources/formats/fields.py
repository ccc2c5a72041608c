"""Looking up DICOM attributes in the elements that pydicom has parsed.

Values are taken from their raw bytes. That is many times faster than pydicom's conversion, and
gives private attributes the same meaning whether or not the file states their types.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.values import convert_SQ

Key = str | int  # a keyword, or a private tag


class Fields:
    """The attributes of a data set, over those of the data sets around it."""

    def __init__(
        self, datasets: Iterable[Dataset | dict[int, Any]], outer: Self | None = None
    ) -> None:
        self._outer = outer
        self._elements: dict[int, Any] = {
            int(tag): element for dataset in datasets for tag, element in dataset.items()
        }

    def _find(self, key: Key) -> Any:
        element = self._elements.get(keyword_dict[key] if isinstance(key, str) else key)
        if element is not None and element.value:
            return element
        return self._outer._find(key) if self._outer else None

    def raw(self, key: Key) -> bytes:
        element = self._find(key)
        return element.value if element is not None and isinstance(element.value, bytes) else b""

    def text(self, key: Key) -> str:
        return self.raw(key).decode("latin-1").strip("\0 ")

    def words(self, key: Key) -> list[str]:
        return [word.strip() for word in self.text(key).upper().split("\\")]

    def decimals(self, key: Key) -> list[float]:
        """Numbers that are stored as text; none if they are absent or are not numbers."""
        try:
            return [float(word) for word in self.text(key).split("\\") if word]
        except ValueError:
            return []

    def decimal(self, key: Key, default: float = 0.0) -> float:
        return next(iter(self.decimals(key)), default)

    def integer(self, key: Key) -> int:
        return int(self.decimal(key))

    def array(self, key: Key, dtype: str) -> np.ndarray:
        """Numbers that are stored in binary."""
        content = self.raw(key)
        order = "<" if not content or self._find(key).is_little_endian else ">"
        return np.frombuffer(content, order + dtype, len(content) // int(dtype[1:]))

    def binary(self, key: Key, dtype: str) -> Any:
        """The first such number, or 0."""
        return next(iter(self.array(key, dtype).tolist()), 0)

    def items(self, key: Key) -> Sequence[Dataset]:
        """The items of a sequence."""
        element = self._find(key)
        if element is None:
            return ()
        if isinstance(element.value, bytes):
            implicit = element.is_implicit_VR or element.VR == "UN"
            return convert_SQ(element.value, implicit, element.is_little_endian)
        return element.value

    def groups(self, item: Dataset, keys: Iterable[Key]) -> "Fields":
        """These fields, overlaid with the given functional groups of an enhanced file's item."""
        groups = Fields([item])
        return Fields((group for key in keys for group in groups.items(key)[:1]), self)
