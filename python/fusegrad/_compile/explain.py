"""Shows what the backend would do, without waiting for Inductor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.report import Finding, GraphBreak, Report


def _without_history(arguments: Any) -> Any:
    """A backward pass or a write in the call must not reach the graph that made an argument."""
    from .torch_private import map_tensors

    @functools.cache
    def stand_in(tensor: Tensor) -> Tensor:
        with torch.enable_grad():
            copy = tensor.detach().requires_grad_().clone()
        vars(copy).update(vars(tensor))
        return copy

    return map_tensors(lambda tensor: tensor.grad_fn is not None, stand_in, arguments)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `torch.compile(fn, backend="fusegrad")` replaces in this call, and what it leaves.

    It runs `fn` once, and then undoes what that changed in memory. I/O is not undone.

    >>> x = torch.ones(4, 8, requires_grad=True)
    >>> fusegrad.explain(lambda x: torch.layer_norm(x, [8]), x).replaced
    ['layer_norm']
    """
    # Imported here because they load the compiler, which takes seconds.
    from .._graph.source import innermost_line
    from .isolation import run_compiled
    from .mask_inputs import checking_masks
    from .passes import Policy, rewrite_or_keep
    from .torch_private import inductor_draws_as_eager, watching_graph_breaks
    from .undo import undoing_changes

    runs: list[list[Finding]] = []
    breaks: dict[str, GraphBreak] = {}

    def record(module: torch.fx.GraphModule, examples: Any) -> Callable[..., Any]:
        findings: list[Finding] = []

        def rewrite() -> Callable[..., Any]:
            policy = Policy(draws=not inductor_draws_as_eager({}))
            findings.extend(rewrite_or_keep(module, policy))
            return module.forward

        forward = checking_masks(module, examples, rewrite)

        def run(*inputs: Any) -> Any:
            runs.append(findings)
            return forward(*inputs)

        return run

    def note_break(reason: str, frames: list[tuple[str, str]]) -> None:
        # Dynamo meets a break again in each function around it.
        source = innermost_line(frames)
        breaks.setdefault(source, GraphBreak(source, reason))

    args, kwargs = _without_history((args, kwargs))
    with undoing_changes(fn, args, kwargs), watching_graph_breaks(note_break):
        run_compiled(lambda: fn(*args, **kwargs), record)
    findings = [finding for run in runs for finding in run]
    return Report(findings, len(runs), list(breaks.values()))
