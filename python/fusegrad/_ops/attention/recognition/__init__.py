"""Reads the attention of an HSTU layer out of a graph of plain PyTorch."""
