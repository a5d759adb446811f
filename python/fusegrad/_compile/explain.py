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

    It runs `fn` once, without Inductor and with the default options. The answer depends on the
    device, the sizes and which tensors need gradients, so pass real inputs. The report prints as a
    table, and has these attributes:

    - `replaced` has an operator's name for each place that was rewritten.
    - `left_alone` has tuples of `operator`, `source` and `reason`.
    - `breaks` has a tuple of `source` and `reason` for each line where a graph broke.
    - `graphs` is the number of graphs that ran. One that runs several times counts each time.

    Afterwards it undoes the call, so `fn` may be a whole training step. Parameters, buffers,
    gradients, optimisers, generators and compiled functions are as they were. That takes host
    memory for a copy of the tensors, and no other thread may use the model or `torch.compile`
    meanwhile.

    It cannot undo I/O, messages to other ranks, the advance of an iterator, or a backward pass
    through a graph from before the call. Nor can it undo changes to an installed package's globals
    and classes, or to its objects that are written in C++ or hold a thread or a lock.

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
