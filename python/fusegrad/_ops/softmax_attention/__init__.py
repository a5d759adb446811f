"""PyTorch's own attention. It has no kernel here: the backend only simplifies its arguments."""
