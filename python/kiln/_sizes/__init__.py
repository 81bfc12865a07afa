"""Traces that serve ranges of sizes, which come from `torch.export`. It is imported when one is first asked for."""
