"""Records a model's own `forward` as a graph, and runs that with the backend's rewrites in it.

`running` and what it imports are light. The rest loads the compiler, so it waits for a first call.
"""
