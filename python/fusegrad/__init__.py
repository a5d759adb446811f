"""Fused training operators for PyTorch that run at the speed of memory."""

from . import jagged, nn, optim
from ._compile.explain import explain
from ._core.native import __version__
from ._core.routing import portable
from ._ops.add_norm import add_norm
from ._ops.attention import hstu_attention
from ._ops.attention.edges import time_edges
from ._ops.embedding import embedding, embedding_dense_backward
from ._ops.embedding_bag import embedding_bag
from ._ops.embedding_dot import embedding_dot
from ._ops.gated import gated
from ._ops.hstu_layer import hstu_layer
from ._ops.layer_norm import layer_norm, rms_norm
from ._ops.linear_cross_entropy import linear_cross_entropy
from ._ops.matmul import dot, matmul, matmul_backward
from ._ops.matmul.linear import linear
from ._ops.norm_multiply_dropout import norm_multiply_dropout
from ._ops.rope import rope
from ._ops.sampled_softmax import sampled_softmax_loss
from ._ops.slices import slice_backward, slices
from ._ops.var_mean import var_mean
from ._patch import explain_patch, patch, unpatch

__all__ = [
    "__version__",
    "add_norm",
    "dot",
    "embedding",
    "embedding_bag",
    "embedding_dense_backward",
    "embedding_dot",
    "explain",
    "explain_patch",
    "gated",
    "hstu_attention",
    "hstu_layer",
    "jagged",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "matmul_backward",
    "nn",
    "norm_multiply_dropout",
    "optim",
    "patch",
    "portable",
    "rms_norm",
    "rope",
    "sampled_softmax_loss",
    "slice_backward",
    "slices",
    "time_edges",
    "unpatch",
    "var_mean",
]
