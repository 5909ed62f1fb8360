"""PyTorch modules and samplers (the `torch` extra)."""
