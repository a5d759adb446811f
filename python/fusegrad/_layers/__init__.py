"""The HSTU layer's module, and what lets a module of `fusegrad.nn` stand in for PyTorch's."""
