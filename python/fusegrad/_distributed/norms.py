"""The rules of the norms and `var_mean`: any dimension that is not reduced may be split."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from .._ops.add_norm import compute_apart_and_copy
from .._ops.dropout import seed_or_draw
from .._ops.var_mean import reduced_dims
from .._torch_private import output_names
from .boundary import from_local, to_local
from .call import Call, Labels, unless_omitted

_WITHOUT_ROWS = ("weight", "bias", "seed", "d_weight", "d_bias")
# 2^64 over the golden ratio. Its multiples keep the shards of consecutive seeds apart.
_SHARD_STRIDE = 0x9E3779B97F4A7C15


def _seed_of_shard(call: Call) -> Tensor:
    """The same on the ranks that hold the same rows, and different on the others."""
    seed: Any = seed_or_draw(call.local["seed"], call.given["dropout_ratio"], call.local["x"])
    shard, replicas = 0, []
    for axis, label in enumerate(call.splits):
        if label is not None:
            shard = shard * call.mesh.size(axis) + call.coordinate[axis]
        elif call.mesh.size(axis) > 1:
            replicas.append(axis)
    # Only a DTensor is known to be the same on every rank. Otherwise the first replica's counts.
    if replicas and not isinstance(call.given["seed"], DTensor):
        whole = call.whole(seed.shape)
        terms = [Partial() if axis in replicas else Replicate() for axis in range(call.mesh.ndim)]
        term = seed * int(not any(call.coordinate[axis] for axis in replicas))
        seed = to_local(from_local(term, whole._replace(values=tuple(terms))), whole)
    return seed ^ (shard * _SHARD_STRIDE % 2**63)


def _norm(call: Call) -> Any:
    """Forward or backward. A mask keeps the rows' dimensions, so that it can be split with them."""
    given, names = call.given, output_names(call.operator.overload)
    first = next(iter(given.values()))
    drops = given.get("dropout_ratio", 0) > 0
    mask = given.get("mask")
    outputs = call.infer() if mask is None else call.infer(mask=_flat_stand_in(mask))
    rows = range(first.dim() - len(given.get("normalized_shape", [-1])))

    def labels(name: str, tensor: Any) -> Labels:
        if not isinstance(tensor, Tensor) or name in _WITHOUT_ROWS:
            return ()
        return () if name == "mask" and not drops else unless_omitted(tensor, first, rows)

    if drops and "mask" in names:
        outputs[-1] = outputs[-1].view(_mask_shape(outputs[0]))
    call.split(
        {name: labels(name, argument) for name, argument in given.items()},
        [labels(*each) for each in zip(names, outputs, strict=True)],
        unsaved=("seed", "x", "residual") if "residual" in given else ("seed",),
    )
    if mask is not None:
        call.local["mask"] = call.local["mask"].flatten()
    elif drops:
        call.local["seed"] = _seed_of_shard(call)

    local, results = dict(zip(names, call.run_locally(), strict=True)), {}
    if "total" in local:
        results["total"] = call.output(1, local.pop("total"))
        call.watched.append(results["total"])
    if "mask" in local:
        mask = local.pop("mask")
        results["mask"] = (
            call.output(len(names) - 1, mask.view(_mask_shape(local["y"])))
            if drops
            else from_local(mask, call.whole(mask.shape))
        )
    results.update({name: call.output(names.index(name), each) for name, each in local.items()})
    return tuple(results[name] for name in names)


def _flat_stand_in(mask: Tensor) -> Tensor:
    return torch.empty(mask.numel(), dtype=mask.dtype, device="meta")


def _mask_shape(y: Tensor) -> list[int]:
    return [*y.shape[:-1], (y.shape[-1] + 7) // 8]


def _var_mean(call: Call) -> Any:
    call.infer()
    input = call.given["input"]
    reduced = reduced_dims(input, call.given["dims"])
    labels = [None if dim in reduced else dim for dim in range(input.dim())]
    kept = labels if call.given["keepdim"] else [each for each in labels if each is not None]
    call.split({"input": labels}, [kept, kept])
    return call.run()


RULES = {
    "layer_norm_forward": _norm,
    "layer_norm_backward": _norm,
    "add_norm_forward": _norm,
    "add_norm_backward": _norm,
    "add_norm_inplace": lambda call: compute_apart_and_copy(*call.given.values()),
    "norm_multiply_dropout_forward": _norm,
    "norm_multiply_dropout_backward": _norm,
    "var_mean_forward": _var_mean,
}
