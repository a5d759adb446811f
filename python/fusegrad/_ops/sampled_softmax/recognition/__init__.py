"""Recognises a sampled softmax in a graph.

`softmaxes` finds the rows' losses. `logits` takes the steps off the softmax's input, and
`candidates` pairs the dots that are left with their table. `hits` and `corrections` turn the steps
into the operator's arguments.
"""
