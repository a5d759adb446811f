"""The `torch.compile` backend: finds fusegrad's operators in the graphs that Dynamo records."""
