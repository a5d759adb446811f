"""Makes up arguments for a layer or a loss, from its signature and the shapes of its parameters."""

import inspect
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from .calls import Call
from .reach import Reach
from .suspects import LOSS, matrices

_LENGTHS, _USUAL_LENGTH, _USUAL_WIDTH = (2, 1, 2), 8, 16
_LAYER_ROLES = "rows offsets ids mask length lengths row_ids dense flags none"
_LOSS_ROLES = "dense ids weights lengths sampler offsets rows row_ids row_weights length none"
# The roles to try first for an argument with such a name and annotation.
_HINTS = {
    "sampler": "sampler",
    ": (<class ')?bool": "false",
    ": (<class ')?float": "one",
    ": (<class ')?int|max_|^n:": "length",
    "(?i:: (typing.|<class ')?(dict|mapping))|payload|extras": "payloads",
    "offset|cu_seq|edges|starts": "offsets",
    "length|lens|num_targets": "lengths",
    "mask|visible|seen|allowed": "mask flags weights",
    "emb|hidden|quer|output|rows|^x:": "",
    "weight": "weights row_weights",
    "time|ids|label|positive|target": "ids row_ids lengths",
}


def _unchanged(rows: Any, *_: Any, **__: Any) -> Any:
    return rows


class Sampler(Module):
    """Gives ids and their rows. Any other method, as for normalising, gives its argument back."""

    def __init__(self, width: int, dtype: torch.dtype, methods: Sequence[str]) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(16, width, dtype=dtype, device="cpu"))
        vars(self).update({name: _unchanged for name in methods if not hasattr(self, name)})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        positives = next(each for each in given if isinstance(each, torch.Tensor))
        count = next((each for each in given if isinstance(each, int)), 4)
        ids = torch.randint(16, (*positives.shape, count), device=positives.device)
        return ids, torch.nn.functional.embedding(ids, self.table)


def _lengths(module: Module) -> list[int]:
    """A table with an entry for each distance shows the padded length."""
    tables = [
        (each.shape[0] + 1) // 2 for each in module.parameters() if each.dim() and each.shape[0] % 2
    ]
    named = [n for each in module.modules() for n in vars(each).values() if type(n) is int]
    squares = [each.shape[-1] for each in module.buffers() if each.dim() > 1]
    found = [*(n for n in tables if n in named), *squares, _USUAL_LENGTH, *tables]
    return [n for n in dict.fromkeys(found) if max(_LENGTHS) <= n <= 2**14]


def _widths(module: Module) -> list[int]:
    counts = Counter(size for shape in matrices(module) for size in shape)
    tables = [
        each.embedding_dim for each in module.modules() if isinstance(each, torch.nn.Embedding)
    ]
    return list(dict.fromkeys([*(size for size, _ in counts.most_common()), *tables, _USUAL_WIDTH]))


class Arguments:
    """`choices` lists padded lengths, widths, and roles for each argument, the likeliest first."""

    def __init__(self, kind: Any, module: Module, operator: str) -> None:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self._required = [p for p in parameters if p.default is p.empty and p.kind not in variable]
        self.choices: list[list[Any]] = [_lengths(module), _widths(module)]
        for parameter in self._required:
            text = f"{parameter.name}: {parameter.annotation}"
            hinted = next((roles for hint, roles in _HINTS.items() if re.search(hint, text)), None)
            usual = (_LOSS_ROLES if operator == LOSS else _LAYER_ROLES).split()
            if hinted is None:
                # Nothing speaks for a role that another argument has already.
                usual.sort(key=[each[0] for each in self.choices].__contains__)
            self.choices.append(list(dict.fromkeys([*(hinted or "").split(), *usual])))
        floats = (each.dtype for each in module.parameters() if each.is_floating_point())
        self._dtype = next(floats, torch.float32)
        (reach := Reach()).module(module)
        self._methods = [name for code in reach.codes for name in code.co_names]

    def call(self, length: int, width: int, *roles: str) -> Call:
        given = zip(
            self._required, (self._made(role, length, width) for role in roles), strict=True
        )
        args, kwargs = [], {}
        for parameter, value in given:
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return Call(tuple(args), kwargs)

    def _made(self, role: str, length: int, width: int) -> Any:
        batch, total = len(_LENGTHS), sum(_LENGTHS)

        def ones(*shape: int, dtype: torch.dtype = self._dtype) -> torch.Tensor:
            return torch.ones(shape, dtype=dtype, device="cpu")

        makers = {
            "rows": lambda: ones(total, width).requires_grad_(),
            "dense": lambda: ones(batch, length, width).requires_grad_(),
            "ids": lambda: ones(batch, length, dtype=torch.int64),
            "row_ids": lambda: ones(total, dtype=torch.int64),
            "weights": lambda: ones(batch, length),
            "row_weights": lambda: ones(total),
            "mask": lambda: ones(length, length).tril(),
            "flags": lambda: ones(length, length, dtype=torch.bool).tril(),
            "lengths": lambda: torch.tensor(_LENGTHS, device="cpu"),
            "offsets": lambda: torch.tensor([0, *_LENGTHS], device="cpu").cumsum(0),
            "sampler": lambda: Sampler(width, self._dtype, self._methods),
        }
        constants: dict[str, Any] = {
            "length": length,
            "none": None,
            "false": False,
            "one": 1.0,
            "payloads": {},
        }
        return makers[role]() if role in makers else constants[role]
