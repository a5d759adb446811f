"""Reads a node as one operation with named arguments, however the model spelled it."""

import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from .memo import from_first_node, once
from .torch_private import has_tag, is_plain_fake, native_pad
from .values import (
    dtype_of,
    equal_sizes,
    example,
    is_float,
    is_literal,
    is_tensor,
    number,
    shape_of,
    tensors_in,
)

_REQUIRED = object()


def _signature(required: str, **optional: Any) -> dict[str, Any]:
    return {**dict.fromkeys(required.split(), _REQUIRED), **optional}


_VARIANCE = _signature("input", dim=None, unbiased=True, keepdim=False, correction=None)
_TABLE_OPTIONS = {"scale_grad_by_freq": False, "sparse": False}
# A call with any other argument, such as `alpha` or `out`, is not read.
_SIGNATURES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "matmul"), _signature("input other")),
    **dict.fromkeys(("expand_as", "getitem", "eq"), _signature("input other")),
    **dict.fromkeys(("sqrt", "rsqrt", "square", "reciprocal"), _signature("input")),
    **dict.fromkeys(("sigmoid", "mT", "neg"), _signature("input")),
    **dict.fromkeys(
        ("ne", "lt", "le", "gt", "ge", "minimum", "maximum"), _signature("input other")
    ),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), _signature("input other")),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _signature("input other")),
    **dict.fromkeys(("logical_not", "bitwise_not", "abs", "exp", "diff"), _signature("input")),
    **dict.fromkeys(("tril", "triu"), _signature("input", diagonal=0)),
    "clamp_max": _signature("input max"),
    "baddbmm": _signature("input batch1 batch2", beta=1, alpha=1),
    "select": _signature("input dim index"),
    "unsqueeze": _signature("input dim"),
    **dict.fromkeys(("mean", "sum"), _signature("input", dim=None, keepdim=False, dtype=None)),
    "var": _VARIANCE,
    "var_mean": _VARIANCE,
    **dict.fromkeys(("tanh", "erf"), _signature("input")),
    "gelu": _signature("input", approximate="none"),
    "silu": _signature("input", inplace=False),
    "cat": _signature("tensors", dim=0),
    "dropout": _signature("input", p=0.5, training=True, inplace=False),
    "layer_norm": _signature("input normalized_shape", weight=None, bias=None, eps=1e-5, cudnn=0),
    "rms_norm": _signature("input normalized_shape", weight=None, eps=None),
    "group_norm": _signature("input num_groups", weight=None, bias=None, eps=1e-5, cudnn=0),
    "normalize": _signature("input", p=2, dim=1, eps=1e-12),
    "norm": _signature("input", p=None, dim=None, keepdim=False),
    "clamp": _signature("input", min=None, max=None),
    "masked_fill": _signature("input mask value"),
    "where": _signature("condition input other"),
    "pad": _signature("input pad", mode="constant", value=None),
    "log_softmax": _signature("input dim", _stacklevel=3, dtype=None),
    "logsumexp": _signature("input dim", keepdim=False),
    "cross_entropy": _signature("input target", weight=None, size_average=None, ignore_index=-100)
    | {"reduce": None, "reduction": "mean", "label_smoothing": 0.0},
    "nll_loss": _signature("input target", weight=None, size_average=None, ignore_index=-100)
    | {"reduce": None, "reduction": "mean"},
    "softmax": _signature("input dim", _stacklevel=3, dtype=None),
    "log": _signature("input"),
    "logaddexp": _signature("input other"),
    "gather": _signature("input dim index"),
    "transpose": _signature("input dim0 dim1"),
    "vecdot": _signature("input other", dim=-1),
    "linear": _signature("input weight", bias=None),
    "addmm": _signature("input mat1 other"),
    "index_select": _signature("input dim index"),
    "narrow": _signature("input dim start length"),
    "slice": _signature("input", dim=0, start=None, end=None, step=1),
    "embedding": _signature("weight indices", padding_idx=-1) | _TABLE_OPTIONS,
    "functional_embedding": _signature("input weight", padding_idx=None, max_norm=None, norm_type=2)
    | _TABLE_OPTIONS,
    "functional_embedding_bag": _signature("input weight", offsets=None, max_norm=None, norm_type=2)
    | {"scale_grad_by_freq": False, "mode": "mean", "sparse": False, "per_sample_weights": None}
    | {"include_last_offset": False, "padding_idx": None},
    "embedding_dense_backward": _signature(
        "grad_output indices num_weights padding_idx scale_grad_by_freq"
    ),
    "slice_backward": _signature("grad_output input_sizes dim start end step"),
    "matmul_backward": _signature("grad input other mask"),
    "repeat_interleave": _signature("input repeats", dim=None, output_size=None),
    "scaled_dot_product_attention": _signature("query key value", attn_mask=None, dropout_p=0.0)
    | {"is_causal": False, "scale": None, "enable_gqa": False},
}
_SYNONYMS = {
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "__eq__": "eq",  # What PyTorch 2.11 and earlier record for `==`.
    "not_equal": "ne",
    **dict.fromkeys(("truediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("linalg_norm", "linalg_vector_norm"), "norm"),
    **dict.fromkeys(("clamp_min", "clip"), "clamp"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    **dict.fromkeys(("to", "type", "type_as", "float", "half", "bfloat16", "double"), "cast"),
    "linalg_vecdot": "vecdot",
    **{f"__{name}__": name for name in ("ne", "lt", "le", "gt", "ge")},
    **{
        spelling.format(name): f"bitwise_{name}"
        for name in ("and", "or", "xor")
        for spelling in ("{}", "{}_", "__{}__")
    },
    **dict.fromkeys(("invert", "inv", "__invert__"), "bitwise_not"),
    "absolute": "abs",
    **dict.fromkeys(("reshape", "view_as", "reshape_as"), "view"),
}
_KEYWORDS = {
    **dict.fromkeys(("self", "x"), "input"),
    **dict.fromkeys(("mat2", "exponent", "y"), "other"),
    **dict.fromkeys(("cudnn_enable", "cudnn_enabled"), "cudnn"),
    "axis": "dim",
    "keepdims": "keepdim",
    "train": "training",
    "ord": "p",
}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_AUGMENTED = {f"i{name}": f"{name}_" for name in _OPERATORS.split()}
VIEWS = ("view", "flatten", "unflatten", "transpose", "mT", "unsqueeze", "squeeze", "getitem")
ZEROS = ("zeros", "zeros_like", "new_zeros")
_TEMPLATED = ("ones_like", "new_ones", "full_like", "new_full")
# These read a tensor's sizes and nothing else.
_MEASURES = ("size", "sym_size", "shape", "dim", "numel", "sym_numel")


@once
def spelled_name(node: Any) -> str | None:
    """Of a method, or of a function of PyTorch's or Python's. One in place ends in `_`."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return None
    target = node.target
    if isinstance(target, str):
        # A model may call `x.__imul__(y)` by name.
        return _AUGMENTED.get(target.strip("_"), target)
    if target is getattr:
        return str(node.args[1])
    if target is functional.embedding or target is functional.embedding_bag:
        return f"functional_{target.__name__}"
    name = getattr(target, "__name__", "").partition(".")[0]
    packet = getattr(target, "overloadpacket", target)
    homes = (torch, functional, operator, torch.Tensor, torch.ops.aten)
    if not name or not (
        any(getattr(home, name, None) is packet for home in homes)
        or target is native_pad
        or getattr(torch.linalg, name.removeprefix("linalg_"), None) is target
    ):
        return None
    return _AUGMENTED.get(name.strip("_"), name)


def called(node: Node) -> str:
    """The name of any function or method that it calls, PyTorch's or not."""
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def subject(node: Node) -> Any:
    """The tensor that a call acts on, given by position or by keyword."""
    named = (node.kwargs[key] for key in ("input", "self", "tensor") if key in node.kwargs)
    return node.args[0] if node.args else next(named, None)


def is_in_place(node: Node) -> bool:
    name = spelled_name(node) or ""
    if name.endswith("_") and not name.endswith("__"):
        return getattr(operator, name, None) is not node.target  # `and_` and `or_` are not.
    # Functions such as `F.relu` say so with a flag.
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return bool({**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("inplace"))


def _is_fresh(node: Node) -> bool:
    """Whether no earlier value shares its memory."""
    if is_in_place(node):
        return overwrites_temporary(node)
    if spelled_name(node) in (None, "getitem"):
        return False
    given = [tensor for each in node.all_input_nodes for tensor in tensors_in(example(each))]
    if not all(is_plain_fake(each) and is_tensor(each) for each in (example(node), *given)):
        return False
    return all(example(node).untyped_storage() is not each.untyped_storage() for each in given)


@from_first_node
def overwrites_temporary(node: Node) -> bool:
    """Whether a call in place changes a value that nothing else can see, as `y *= u` may."""
    target = subject(node) if is_in_place(node) else None
    return isinstance(target, Node) and readers(target) == [node] and _is_fresh(target)


@once
def name_of(node: Any) -> str | None:
    """One name for all the spellings of an operation."""
    name = spelled_name(node)
    if name is not None and is_in_place(node):
        if not overwrites_temporary(node):
            return None
        name = name.removesuffix("_")
    is_view = name == "view" and is_tensor(node) and is_tensor(subject(node))
    if is_view and dtype_of(node) != dtype_of(subject(node)):
        return "bit_cast"
    return _SYNONYMS.get(name, name) if name else None


def is_pointwise(node: Node) -> bool:
    return (name := name_of(node)) is not None and has_tag(name, torch.Tag.pointwise)


def read(node: Any, name: str) -> Any:
    """The arguments of `node` as attributes, if it is the operation `name`; or else None."""
    return _arguments(node, name) if name_of(node) == name else None


def _arguments(node: Node, name: str) -> Any:
    signature = _SIGNATURES[name]
    positional = node.args[:1] if node.target is getattr else node.args
    given = dict(zip(signature, positional, strict=False))
    given.update({_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()})
    arguments = {**signature, **given}
    fits = len(positional) <= len(signature) == len(arguments)
    complete = all(value is not _REQUIRED for value in arguments.values())
    return SimpleNamespace(**arguments) if fits and complete else None


def either_way(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a commutative operation, in both orders."""
    call = read(node, name)
    return [(call.input, call.other), (call.other, call.input)] if call else []


def is_measure(node: Node) -> bool:
    return spelled_name(node) in _MEASURES


@once
def readers(node: Node) -> list[Node]:
    """The users that depend on more than its sizes."""
    return [user for user in node.users if not is_measure(user)]


@once
def operands(node: Node) -> dict[Node, None]:
    """The nodes whose values it reads, in order. In `a.type_as(b)`, b is only a template."""
    if name_of(node) in ("cast", "expand_as", "view"):
        return {subject(node): None}
    if name_of(node) in _TEMPLATED:
        return {each: None for each in node.all_input_nodes if each is not subject(node)}
    return {} if name_of(node) in ZEROS else dict.fromkeys(node.all_input_nodes)


@once
def value_readers(node: Node) -> list[Node]:
    """Its readers, less those that take it as a template."""
    return [user for user in readers(node) if node in operands(user)]


def sole_reader(node: Node) -> Node | None:
    users = value_readers(node)
    return users[0] if len(users) == 1 else None


def unchanged_source(node: Node) -> Node | None:
    """The argument that a call such as `x.float()` of a float32 x returns as it is."""
    name = spelled_name(node) or ""
    if name == "dropout" and (call := _arguments(node, name)):
        drops_nothing = not is_tensor(call.p) and statically_known_true(example(call.p) == 0)
        return call.input if call.training is False or drops_nothing else None
    source = subject(node) if _SYNONYMS.get(name, name) in ("cast", "contiguous") else None
    is_same = isinstance(source, Node) and is_tensor(node) and example(source) is example(node)
    return source if is_same else None


def cast_source(node: Any) -> Node | None:
    """What `node` converts to another floating-point dtype on the same device."""
    if name_of(node) != "cast" or not (is_float(node) and is_float(source := subject(node))):
        return None
    return source if example(source).device == example(node).device else None


def unwidened(node: Any) -> Any:
    """Looks through a cast from 16 bits to float32, which the kernels make as they read."""
    source = cast_source(node)
    widens = source and dtype_of(source).itemsize == 2 and dtype_of(node) == torch.float32
    return source if widens else node


@from_first_node
def squeezed(node: Any) -> Any:
    """Looks through views that only add or drop dimensions of size one."""
    if name_of(node) not in ("view", "flatten", "unsqueeze", "squeeze", "getitem"):
        return node
    source = subject(node)
    # An index that is a tensor or a list may reorder the elements.
    if call := read(node, "getitem"):
        index = call.other if isinstance(call.other, tuple) else (call.other,)
        if not all(each is None or each is ... or isinstance(each, (int, slice)) for each in index):
            return node
    if not (is_tensor(node) and is_tensor(source)):
        return node
    sizes = (
        [size for size in shape_of(each) if not is_literal(size, 1)] for each in (node, source)
    )
    return squeezed(source) if equal_sizes(*sizes) else node


def dropout_at(node: Any) -> tuple[Node, float] | None:
    """What it drops from, and the ratio."""
    call = read(node, "dropout")
    ratio = number(call.p) if call and call.training is True else None
    return (call.input, float(ratio)) if ratio is not None and 0 <= ratio <= 1 else None


def selection_at(node: Any) -> tuple[Node, Any, Any] | None:
    """A condition, what is taken where it holds, and what is taken elsewhere."""
    if call := read(node, "masked_fill"):
        return call.mask, call.value, call.input
    if name_of(node) == "where" and node.op == "call_method":
        given = dict(zip(("input", "condition", "other"), node.args, strict=False)) | node.kwargs
        return given["condition"], given["input"], given["other"]
    call = read(node, "where")
    return (call.condition, call.input, call.other) if call else None


def uniform_value(argument: Any) -> float | None:
    """The number that it is, or that all the elements of a new tensor are."""
    name = name_of(argument)
    if name == "cast" and is_float(argument) and is_float(subject(argument)):
        return uniform_value(subject(argument))
    if name in (*ZEROS, "ones", "ones_like", "new_ones"):
        return 0 if name in ZEROS else 1
    value = argument
    if name in ("full", "full_like", "new_full"):
        value = argument.kwargs.get("fill_value", argument.args[-1] if argument.args else None)
    elif name in ("tensor", "scalar_tensor", "new_tensor") and argument.args:
        value = argument.args[-1]
    if not isinstance(value, (int, float)):
        return None
    is_exact = value is argument or is_float(argument) or value in (0, 1)
    return value if is_exact else None
