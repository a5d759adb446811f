"""Recognises the cross-entropy of a product in a graph.

`losses` finds the rows' losses and their logits, and `heads` follows those back to the product.
"""
