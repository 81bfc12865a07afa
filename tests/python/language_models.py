"""Small language models with random weights."""

import torch
import transformers

VOCABULARY = 97
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "initializer_range": 0.3,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 8}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 200, "initializer_range": 0.3}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_BART = {
    "d_model": 32,
    "max_position_embeddings": 128,
    "init_std": 0.3,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": None,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}

DECODERS = {
    "llama": _GROUPED,
    "gpt2": _GPT,
    "mistral": _GROUPED | {"sliding_window": 5},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma2": _GROUPED | _MIXED,
    "gemma3_text": _GROUPED | _MIXED,
    "phi": _DECODER,
    "phi3": _DECODER,
    "gpt_neox": _DECODER,
    "olmo2": _GROUPED,
    "starcoder2": _GROUPED | {"sliding_window": 6},
    "opt": _DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
    "falcon": _DECODER,
    "gptj": _GPT | {"rotary_dim": 4},
}
ENCODER_DECODERS = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": _BART,
}
# These cannot use a cache of fixed capacity.
OTHERS = {
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 5,
        "initializer_range": 0.3,
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "mixtral": _GROUPED | {"num_local_experts": 4},
}


def small_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **_TOKENS | (DECODERS | ENCODER_DECODERS | OTHERS)[kind] | changes)
    maker = transformers.AutoModelForSeq2SeqLM if kind in ENCODER_DECODERS else transformers.AutoModelForCausalLM
    return maker.from_config(config).eval()


def prompts(*lengths, pads_left=True):
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if pads_left else mask
    return {"input_ids": ids * mask, "attention_mask": mask}


def exactly(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


def cache_in(output):
    return output.get("cache", output.get("past_key_values"))
