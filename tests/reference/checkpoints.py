"""Writes a small random checkpoint of each family, llama.cpp's conversion of it, and transformers' scores.

usage: checkpoints.py LLAMA_CPP_SOURCE TEXT FOLDER
"""

import importlib
import json
import runpy
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

TOKENS, VOCABULARY = 256, 512
SHAPE = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}


def long_rope(pairs, **more):
    factors = {
        "short_factor": [1 + pair / 9 for pair in range(pairs)],
        "long_factor": [1.0 + pair for pair in range(pairs)],
    }
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors, **more}
    return {"rope_parameters": rope, "original_max_position_embeddings": 64}


FAMILIES = {
    "llama-3.1": (
        "llama",
        {"rope_parameters": {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-large-bias": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen2.5-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3-moe": (
        "qwen3_moe",
        {
            "head_dim": 64,
            "num_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
        },
    ),
    "mistral-window": ("mistral", {"sliding_window": 24}),
    "mistral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": {
                **YARN,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "mixtral": ("mixtral", EXPERTS),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 7,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 24,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "phi3-window": ("phi3", {"sliding_window": 24, "original_max_position_embeddings": 1024}),
    "phi3.5": ("phi3", long_rope(16)),
    "phi4-mini": (
        "phi3",
        {
            **long_rope(12, partial_rotary_factor=0.75),
            "partial_rotary_factor": 0.75,
            "tie_word_embeddings": True,
        },
    ),
    "smollm3": ("smollm3", {}),
    "granite": ("granite", GRANITE),
    "granite-moe": ("granitemoe", {**GRANITE, **EXPERTS}),
}


def random_weights(name, shape, is_gemma):
    """Matrices are exact in q8_0, so that a conversion loses nothing."""
    if "norm" in name:
        return torch.rand(shape) - 0.5 + (not is_gemma)
    if len(shape) == 1:
        return torch.rand(shape) - 0.5
    levels = torch.randint(-127, 128, shape).float()
    levels[..., ::32] = 127
    return levels / (512 if "q_proj" in name else 1024)


def main(source, text, folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train(
        [str(text)],
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<s>", "</s>", "<unk>"],
        show_progress=False,
    )
    tokenizer = transformers.GPT2Tokenizer(*trained.save_model(str(folder)))
    tokens = tokenizer(text.read_text()).input_ids[:TOKENS]
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    # The converter knows only published vocabularies.
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name, (model_type, settings) in FAMILIES.items():
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(model_type, **{**SHAPE, **settings})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        with torch.no_grad():
            for key, weights in model.named_parameters():
                weights.copy_(random_weights(key, weights.shape, "gemma" in name))
            if name == "qwen2-large-bias":
                # As in its published weights: hundreds, in dimensions that hardly turn.
                model.model.layers[0].self_attn.k_proj.bias[[15, 31, 46]] = torch.tensor(
                    [300.0, -200.0, 400.0]
                )
            scores = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        checkpoint = folder / name
        model.save_pretrained(checkpoint)
        tokenizer.save_pretrained(checkpoint)
        (checkpoint / "scores.json").write_text(json.dumps([tokens, scores.tolist()]))
        sys.argv[1:] = [str(checkpoint), "--outtype", "f32", "--outfile", str(checkpoint / "theirs.gguf")]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    print(json.dumps(list(FAMILIES)))


main(*map(Path, sys.argv[1:]))
