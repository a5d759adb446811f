"""Turns a declaration into an operator. It imports none of the operators."""
