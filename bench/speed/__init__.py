"""kiln against eager PyTorch, on other models and under other conditions."""
