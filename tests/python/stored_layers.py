"""The classes that the files in `stored/` name. Their names and results must never change."""

import torch
from torch import nn

CALLS = []


class ShiftedNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width))
        self.floor = 0.01

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.floor).sqrt() * (1 + self.gain)


class LoggingNorm(ShiftedNorm):
    """Version 0.1.0 patched it, in spite of its side effect."""

    def forward(self, x):
        CALLS.append(x.dtype)
        return super().forward(x)


class Classifier(nn.Linear):
    pass


def layers(library):
    """Takes `torch.nn` or `fusegrad.nn`."""
    table = library.Embedding(7, 4, padding_idx=0)
    return [table, library.LayerNorm(4), library.Linear(4, 6), library.RMSNorm(6)]


def plain_model():
    return nn.Sequential(*layers(nn), ShiftedNorm(6), LoggingNorm(6), Classifier(6, 3))
