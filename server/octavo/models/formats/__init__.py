"""The ways that checkpoints store tensors. `checkpoint.py` is the one reader in front of them."""
