"""An array's shape and element type, as DLPack and the CUDA array interface describe them."""

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple, SupportsIndex

Shape = SupportsIndex | Iterable[SupportsIndex]


class Element(NamedTuple):
    name: str
    dlpack_code: int
    itemsize: int
    typestr: str | None


_FAMILIES = [
    ("int", 0, "i", (1, 2, 4, 8)),
    ("uint", 1, "u", (1, 2, 4, 8)),
    ("float", 2, "f", (2, 4, 8)),
    ("complex", 5, "c", (8, 16)),
]
_ELEMENTS = [
    Element(
        f"{name}{8 * size}", code, size, f"{'<' if size > 1 else '|'}{letter}{size}"
    )
    for name, code, letter, sizes in _FAMILIES
    for size in sizes
] + [Element("bfloat16", 4, 2, None), Element("bool", 6, 1, "|b1")]
_NAMED = {element.name: element for element in _ELEMENTS}
_NAMED |= {element.typestr[1:]: element for element in _ELEMENTS if element.typestr}
_ALIASES = {
    "int": "int64",
    "float": "float64",
    "complex": "complex128",
    "bool_": "bool",
}


def _element(dtype: object) -> Element:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lstrip("<=|")
    try:
        return _NAMED[_ALIASES.get(name, name)]
    except KeyError:
        names = ", ".join(element.name for element in _ELEMENTS)
        raise TypeError(
            f"dtype is {dtype!r}. Give one of these, by name or as a type: {names}."
        ) from None


class Layout:
    """Contiguous, with the last index changing fastest."""

    def __init__(self, shape: Shape, dtype: object) -> None:
        try:
            self.shape: tuple[int, ...] = (operator.index(shape),)  # type: ignore[arg-type]
        except TypeError:
            if not isinstance(shape, Iterable):
                raise TypeError(
                    f"shape is {shape!r}. Give a whole number, or a tuple of them."
                ) from None
            self.shape = tuple(map(operator.index, shape))
        self.element = _element(dtype)
        self.nbytes = math.prod(self.shape) * self.element.itemsize
        if not all(0 <= number < 2**63 for number in (*self.shape, self.nbytes)):
            raise ValueError(
                f"shape is {self.shape}. No extent may be negative, and the array must be under 2**63 bytes."
            )

    @property
    def strides(self) -> list[int]:
        """In elements."""
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
