"""An HSTU next-item recommender that trains with plain PyTorch or with fusegrad."""
