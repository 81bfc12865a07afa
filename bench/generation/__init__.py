"""Generating text with kiln, eager PyTorch, CTranslate2 and llama.cpp, each in a process of its own."""
