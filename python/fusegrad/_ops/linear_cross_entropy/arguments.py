"""Turns a recognised head and its loss into a call of the operator."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..._core.dtypes import accumulation_dtype
from ..._core.reductions import REDUCTIONS
from ..._graph.arranging import Call, arranged, calls_of
from ..._graph.rewrite import Builder
from ..._graph.values import dtype_of, example, is_tensor, shape_of
from . import LinearCrossEntropy
from .recognition.heads import Head, Scale
from .recognition.losses import Loss


@dataclass(frozen=True)
class FoundLoss:
    loss: Loss
    head: Head

    @property
    def product(self) -> Node:
        return self.head.steps.values.node

    @property
    def dtype(self) -> torch.dtype:
        """The product's dtype, to which autocast rounds the model's operands."""
        return dtype_of(self.product)

    @property
    def reads(self) -> list[Node]:
        head, steps = self.head, self.head.steps
        given = [head.input.node, head.table.node, self.loss.target, self.loss.weight]
        given += [bias.placed.node for bias in steps.biases]
        given += [variable for _, variable in steps.scale.variables]
        return [each for each in given if each and is_tensor(each)]

    @property
    def size_holders(self) -> list[Node]:
        arguments = self.product.graph.find_nodes(op="placeholder")
        return self.reads + [each for each in arguments if type(example(each)) is torch.SymInt]

    def call(self, builder: Builder, reduction: str) -> Node:
        call = calls_of(builder, self.size_holders)
        loss, head, scale = self.loss, self.head, self.head.steps.scale
        input = arranged(call, head.input, [loss.rows, head.summed])
        input = self._scaled(builder, input, Scale(1, scale.variables))
        table = arranged(call, head.table, [loss.classes, head.summed])
        is_master_copy = dtype_of(table) == accumulation_dtype(self.dtype)
        results = builder.run(
            LinearCrossEntropy,
            input=builder.cast(input, self.dtype),
            linear_weight=table if is_master_copy else builder.cast(table, self.dtype),
            target=self._target(call, input),
            linear_bias=self._bias(builder, call),
            weight=loss.weight and self._beside(builder, loss.weight),
            reduction=REDUCTIONS[reduction],
            ignore_index=loss.ignore_index,
            label_smoothing=loss.label_smoothing,
            logit_scale=float(scale.number),
            softcap=head.steps.softcap and float(head.steps.softcap),
        )
        return builder.parts(1, results)[0]

    def _target(self, call: Call, input: Node) -> Node:
        if (target := self.loss.target) is None:
            return call(torch.arange, shape_of(input)[0], device=example(input).device)
        target = target if example(target).dim() == 1 else call("flatten", target)
        return target if dtype_of(target) == torch.int64 else call("long", target)

    def _bias(self, builder: Builder, call: Call) -> Node | None:
        """The sum of the biases, divided by the scale that the operator will apply to it."""
        steps, total = self.head.steps, None
        for placed, scale in steps.biases:
            bias = arranged(call, placed, [self.loss.classes])
            bias = self._scaled(builder, bias, scale.times("div", steps.scale.number))
            total = bias if total is None else call("add", self._widened(builder, total), bias)
        return total and self._beside(builder, total)

    def _scaled(self, builder: Builder, values: Node, scale: Scale) -> Node:
        steps: list[tuple[str, Any]] = [("mul", scale.number)] * (scale.number != 1)
        for step, factor in [*steps, *scale.variables]:
            if is_tensor(factor) and shape_of(factor):
                factor = builder.call("reshape", factor, [])
            values = builder.call(step, self._widened(builder, values), factor)
        return values

    def _widened(self, builder: Builder, values: Node) -> Node:
        return builder.cast(values, accumulation_dtype(self.dtype))

    def _beside(self, builder: Builder, values: Node) -> Node:
        return values if dtype_of(values) == self.dtype else self._widened(builder, values)
