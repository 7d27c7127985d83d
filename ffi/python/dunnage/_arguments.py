"""Python values as the C API takes them. ctypes would silently wrap a number that does not fit."""

import operator
import re
from collections.abc import Mapping
from fractions import Fraction

SIZE_MAX = 2**64 - 1
Size = int | float | str
"""Bytes, or text as in the settings: "512M", "1.5 GiB" or "unlimited". Every unit is a power of 1,024."""

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?")


def size(name: str, value: Size, least: int = 0) -> int:
    if isinstance(value, str):
        text = value.strip().lower()
        if text == "unlimited":
            return SIZE_MAX
        found = _SIZE.fullmatch(text)
        if not found or not (found[2] or found[1].isdigit()):
            raise ValueError(
                f'{name} is {value!r}. Give a size such as "512M" or "2GiB".'
            )
        count = int(Fraction(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    else:
        count = int(value) if isinstance(value, float) else operator.index(value)
    if not least <= count <= SIZE_MAX:
        raise ValueError(
            f"{name} is {value!r}. Give a size from {least} to 2**64 - 1 bytes."
        )
    return count


def ordinal(name: str, value: int) -> int:
    if not 0 <= operator.index(value) < 2**31:
        raise ValueError(f"{name} is {value}. Give a number that counts from 0.")
    return operator.index(value)


def choice(name: str, value: str | None, choices: Mapping[str, int]) -> int:
    """Zero, the default, for None."""
    if value is None:
        return 0
    try:
        return choices[value.strip().lower().replace("-", "_")]
    except KeyError:
        raise ValueError(
            f"{name} is {value!r}. Give one of: {', '.join(choices)}."
        ) from None


def text(value: str | None) -> bytes | None:
    return None if value is None else value.encode()
