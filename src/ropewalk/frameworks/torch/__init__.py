"""PyTorch: the kernels in eager mode, and the generic engine wherever something must see the operations."""

from ropewalk.frameworks.torch.framework import FRAMEWORK

__all__ = ["FRAMEWORK"]
