"""What sandboxed code holds in place of a real object. Each use of one goes to its sandbox."""

from typing import Any, NamedTuple, NoReturn

from .assumptions import ABSENT, Source
from .refusal import Refusal, require


class Real(NamedTuple):
    """A real object, the way to it from the module, and what the code calls it."""

    sandbox: Any
    value: Any
    source: Source
    label: str
    # For a method, its `self` or `cls`.
    bound: tuple[object, ...] = ()


def behind(stand_in: object) -> Real:
    return object.__getattribute__(stand_in, "real")


def is_stand_in(value: object) -> bool:
    """`isinstance` would ask for its `__class__`."""
    return issubclass(type(value), StandIn)


def refuse_use(stand_in: object, *_: object) -> NoReturn:
    real = behind(stand_in)
    raise Refusal(f"it uses {real.label}, a {type(real.value).__name__}, which can change unseen")


class StandIn:
    def __init__(self, real: Real) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        real = behind(self)
        value = real.sandbox.attribute(real, name)
        require(value is not ABSENT, f"it reads {real.label}.{name}, which does not exist")
        return value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = behind(self)
        return real.sandbox.call(real, *real.bound, *args, **kwargs)

    # `object` would answer the first six itself. The rest are here for the message.
    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __format__ = refuse_use
    __getitem__ = __contains__ = __len__ = __float__ = __add__ = __radd__ = refuse_use
