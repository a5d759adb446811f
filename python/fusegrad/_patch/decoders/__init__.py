"""Finds the gates, rotations and heads of language models, by reading their code."""
