"""Finds users and items by their ids, which may be any text."""

from collections.abc import Sequence

from hstu.fields import parse_number


def find_code(ids: Sequence[str], typed: str) -> int | None:
    """Where `ids`, a `user_ids` or `item_ids`, holds the id that someone typed; else None."""
    typed = typed.strip()
    if typed not in ids and all(name.removeprefix("-").isdecimal() for name in ids):
        number = parse_number(typed)
        if number is not None and number == int(number):
            typed = str(int(number))
    return ids.index(typed) if typed in ids else None
