"""The modules' uses of PyTorch's private interfaces."""

from torch.utils._python_dispatch import _disable_current_modes

# Inside it, tensors are real even while a model is being built from fake ones.
without_dispatch_modes = _disable_current_modes
