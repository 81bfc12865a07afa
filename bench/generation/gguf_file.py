"""Writes a model of the Llama family for llama.cpp, without a tokenizer."""

import ctypes
from pathlib import Path
from typing import Any

import gguf


def write(model: Any, path: Path) -> None:
    config = model.config
    depth = config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(depth)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring pairs of a head, and transformers its two halves.
            weight = weight.unflatten(0, (-1, 2, depth // 2)).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(path: Path, precision: str) -> None:
    """Replaces the file by llama.cpp's own BF16, Q8_0 or Q4_0 form of it."""
    import llama_cpp as llama

    kinds = gguf.LlamaFileType
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = {"bfloat16": kinds.MOSTLY_BF16, "int8": kinds.MOSTLY_Q8_0, "int4": kinds.MOSTLY_Q4_0}[precision]
    narrow = path.with_name(f"{path.name}-{precision}")
    if llama.llama_model_quantize(bytes(path), bytes(narrow), ctypes.byref(settings)) != 0:
        raise RuntimeError("llama_model_quantize failed")
    narrow.replace(path)
