"""Shows what the backend would do, without waiting for Inductor."""

from collections.abc import Callable
from typing import Any

import torch

from .report import Finding, Report
from .torch_private import inductor_draws_as_eager, uncompiled


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `torch.compile(fn, backend="fusegrad")` replaces in this call, and what it leaves.

    It runs `fn` once. As after `torch.compiler.reset()`, compiled functions then compile anew.
    """
    # Imported here because they load the compiler, which takes seconds.
    from .passes import Policy, rewrite_graph

    graphs: list[list[Finding]] = []

    def record(module: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
        graphs.append(rewrite_graph(module, Policy(draws=not inductor_draws_as_eager({}))))
        return module.forward

    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    torch.compiler.reset()
    try:
        with torch.random.fork_rng(gpus):
            torch.compile(uncompiled(fn), backend=record)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return Report([finding for findings in graphs for finding in findings], len(graphs))
