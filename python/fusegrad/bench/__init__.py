"""`python -m fusegrad bench`: fusegrad's operators, checked and then timed beside their peers."""

from ._cli import add_arguments, run

__all__ = ["add_arguments", "run"]
