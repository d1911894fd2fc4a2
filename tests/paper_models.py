"""The paper's seven models with the keys and nesting of their published `config.json`, and tiny random weights."""

import json

from tests.tiny_models import copy_tokenizer

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 49152,
    "initializer_range": 0.2,
}
_COMMON = {"torch_dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
_DECODER = _COMMON | _SIZES | {"tie_word_embeddings": False, "max_position_embeddings": 32768, "rope_theta": 1e6}
_LLAMA = _DECODER | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 5e5}
_QWEN = _DECODER | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "sliding_window": 131072,
    "use_sliding_window": False,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _make_gemma_config(**text_config):
    text_config |= {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision_sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision_config = {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14, "vision_use_head": False}
    return _COMMON | {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "mm_tokens_per_image": 4,
        "text_config": _SIZES | {"sliding_window": 1024, "num_hidden_layers": 6} | text_config,
        "vision_config": vision_sizes | vision_config,
    }


PAPER_CONFIGS = {
    "llama-3-8b": _LLAMA | {"max_position_embeddings": 8192, "rope_scaling": None},
    "llama-3.3-70b": _LLAMA | {"max_position_embeddings": 131072, "head_dim": 32, "rope_scaling": _LLAMA_3_ROPE},
    "mistral-7b": _DECODER | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": None},
    "qwen2.5-7b": _QWEN | {"max_window_layers": 28},
    "qwen2.5-72b": _QWEN | {"max_window_layers": 70},
    "gemma-3-4b": _make_gemma_config(),
    "gemma-3-27b": _make_gemma_config(head_dim=128, query_pre_attn_scalar=168),
}


def save_paper_model(name, directory, tokenizer_directory):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    directory.mkdir()
    config_path, config_text = directory / "config.json", json.dumps(PAPER_CONFIGS[name])
    config_path.write_text(config_text)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory)).save_pretrained(directory)
    config_path.write_text(config_text)  # Saving rewrote it in the current layout.
    copy_tokenizer(tokenizer_directory, directory)
    return directory
