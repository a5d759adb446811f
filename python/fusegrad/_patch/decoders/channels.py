"""Symbols for the tensors of a rotary embedding. Each channel is a polynomial in the arguments'."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..assumptions import Assumptions
from ..refusal import Refusal, require
from ..symbols import assume_own_method, refusing
from ..terms import promoted

# For each dimension before the channels, which of the argument's it is. None is a new one.
Axes = tuple[int | None, ...]
_METHODS = ("chunk", "dim", "float", "neg", "size", "split", "to", "type_as", "unsqueeze")
_ONLY_CHANNELS = "it cuts or joins along another dimension than the channels"


class Atom(NamedTuple):
    """One channel of an argument."""

    argument: int
    channel: int
    axes: Axes


# The coefficient of each product of atoms.
Polynomial = dict[tuple[Atom, ...], float]


def product_of(*atoms: Atom) -> tuple[Atom, ...]:
    return tuple(sorted(atoms, key=repr))


def _sum(terms: Sequence[tuple[tuple[Atom, ...], float]]) -> Polynomial:
    total: Any = Counter()
    for atoms, coefficient in terms:
        total[atoms] += coefficient
    # A term that cancels is kept, since an infinity in it would not.
    return dict(total)


def _plus(a: Polynomial, b: Polynomial) -> Polynomial:
    return _sum([*a.items(), *b.items()])


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _sum([(product_of(*x, *y), c * d) for x, c in a.items() for y, d in b.items()])


@dataclass
class Session:
    """What the symbols of one reading share."""

    assumptions: Assumptions
    dtypes: Sequence[torch.dtype]
    # The arguments of which autograd saves a copy, so that the caller may overwrite them.
    copied: set[int] = field(default_factory=set)


class _Shape:
    def __init__(self, channels: "Channels") -> None:
        self._channels = channels

    def __getitem__(self, dim: int) -> int:
        return self._channels._size(dim)

    __eq__ = __ne__ = __bool__ = refusing("it looks at a tensor's whole shape")


def _operator(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def checked(self: "Channels", *args: Any) -> Any:
        assume_own_method(self._session.assumptions, name)
        return method(self, *args)

    return checked


@dataclass(frozen=True, eq=False, repr=False)
class Channels:
    """Stands for a tensor, with a polynomial for each of its channels.

    `_is_joined` says whether it has the contiguous layout that `cat` gives. It is None for `cos`
    and `sin`, which are broadcast and so do not decide a result's layout.
    """

    _session: Session
    _values: list[Polynomial]
    _rank: int
    dtype: torch.dtype
    _is_joined: bool | None

    @classmethod
    def given(cls, session: Session, argument: int, rank: int, width: int) -> "Channels":
        axes = tuple(range(rank - 1))
        values: list[Polynomial] = [{(Atom(argument, each, axes),): 1} for each in range(width)]
        return cls(session, values, rank, session.dtypes[argument], False if argument < 2 else None)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim"):
            return _Shape(self) if name == "shape" else self._rank
        require(name in _METHODS, f"it uses Tensor.{name}")
        assume_own_method(self._session.assumptions, name)
        return getattr(self, f"_{name}")

    def _dim(self) -> int:
        return self._rank

    def _is_last(self, dim: object) -> bool:
        return type(dim) is int and dim in (-1, self._rank - 1)

    def _size(self, dim: object = None) -> int:
        require(self._is_last(dim), "it looks at another size than the channels'")
        return len(self._values)

    def _to(self, dtype: torch.dtype) -> "Channels":
        allowed = (*self._session.dtypes, torch.float32)
        require(type(dtype) is torch.dtype and dtype in allowed, "it converts to another dtype")
        return self if dtype == self.dtype else replace(self, dtype=dtype)._as_a_copy()

    def _as_a_copy(self) -> "Channels":
        terms = (atoms for value in self._values for atoms in value if len(atoms) == 1)
        self._session.copied.update(atom.argument for (atom,) in terms)
        return self

    def _float(self) -> "Channels":
        return self._to(torch.float32)

    def _type_as(self, other: "Channels") -> "Channels":
        return self._to(other.dtype)

    def _unsqueeze(self, dim: int) -> "Channels":
        at = dim + self._rank + 1 if dim < 0 else dim
        require(0 <= at < self._rank, "it adds a dimension after the channels")

        def moved(atom: Atom) -> Atom:
            return atom._replace(axes=(*atom.axes[:at], None, *atom.axes[at:]))

        values = [
            {product_of(*map(moved, atoms)): factor for atoms, factor in value.items()}
            for value in self._values
        ]
        return replace(self, _values=values, _rank=self._rank + 1)

    def _part(self, index: Any) -> "Channels":
        items = list(index) if type(index) is tuple else [index]
        require(
            all(each is None or each is ... or type(each) is slice for each in items),
            _ONLY_CHANNELS,
        )
        rest = [slice(None)] * (self._rank - sum(type(each) is slice for each in items))
        at = items.index(...) if ... in items else len(items)
        *leading, last = items[:at] + rest + items[at + 1 :]
        is_whole = all(each is None or each == slice(None) for each in leading)
        require(is_whole and type(last) is slice and (last.step or 1) > 0, _ONLY_CHANNELS)
        result = replace(self, _values=self._values[last.start : last.stop : last.step])
        for dim in (dim for dim, each in enumerate(leading) if each is None):
            result = result._unsqueeze(dim)
        return result

    def _split(self, split_size: Any, dim: int = 0) -> tuple["Channels", ...]:
        require(self._is_last(dim), _ONLY_CHANNELS)
        width = len(self._values)
        if type(split_size) is int:
            ends = [*range(split_size, width, split_size), width]
        else:
            ends = [sum(split_size[: index + 1]) for index in range(len(split_size))]
        require(ends[-1] == width, "it splits the channels into parts that do not add up")
        bounds = zip([0, *ends], ends, strict=False)
        return tuple(replace(self, _values=self._values[start:end]) for start, end in bounds)

    def _chunk(self, chunks: int, dim: int = 0) -> tuple["Channels", ...]:
        return self._split(-(-len(self._values) // chunks), dim)

    def _neg(self) -> "Channels":
        return self._scaled(-1)

    def _scaled(self, number: float) -> "Channels":
        values = [{atoms: number * c for atoms, c in value.items()} for value in self._values]
        return replace(self, _values=values)._as_a_copy()

    def _with(self, other: Any, combine: Callable[..., Polynomial]) -> "Channels":
        if type(other) in (int, float) and combine is _times:
            return self._scaled(other)
        require(type(other) is Channels, "it computes with something other than its arguments")
        a, b = self, other
        while a._rank != b._rank:
            a, b = (a._unsqueeze(0), b) if a._rank < b._rank else (a, b._unsqueeze(0))
        require(len(a._values) == len(b._values), "it broadcasts along the channels")
        values = [combine(x, y) for x, y in zip(a._values, b._values, strict=True)]
        # PyTorch takes a result's layout from the first operand that is not broadcast.
        is_joined = b._is_joined if a._is_joined is None else a._is_joined
        return Channels(self._session, values, a._rank, promoted(a.dtype, b.dtype), is_joined)

    __getitem__, __neg__ = _operator("__getitem__", _part), _operator("__neg__", _neg)
    __mul__ = _operator("__mul__", lambda self, other: self._with(other, _times))
    __rmul__ = _operator("__rmul__", lambda self, other: self._with(other, _times))
    __add__ = _operator("__add__", lambda self, other: self._with(other, _plus))
    __sub__ = _operator("__sub__", lambda self, other: self._with(other._neg(), _plus))
    __iadd__ = __isub__ = __imul__ = refusing("it changes a tensor in place")
    __bool__ = __len__ = __iter__ = __eq__ = __ne__ = __hash__ = __repr__ = __format__ = refusing(
        "it looks at a tensor"
    )


def cat(tensors: Sequence[Channels], dim: int = 0) -> Channels:
    first = tensors[0]
    if not all(each._is_last(dim) and each._rank == first._rank for each in tensors):
        raise Refusal(_ONLY_CHANNELS)
    dtype = first.dtype
    for each in tensors:
        dtype = promoted(dtype, each.dtype)
    values = [value for each in tensors for value in each._values]
    is_joined = None if first._is_joined is None else True
    return Channels(first._session, values, first._rank, dtype, is_joined)._as_a_copy()
