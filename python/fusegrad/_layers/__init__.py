"""What lets a module of `fusegrad.nn` stand in for PyTorch's."""
