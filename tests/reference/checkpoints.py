"""Writes a small random checkpoint of each family, llama.cpp's conversion of it, and transformers' scores.

usage: checkpoints.py LLAMA_CPP_SOURCE TEXT FOLDER
"""

import importlib
import json
import runpy
import sys
from pathlib import Path

import safetensors.torch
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
DELTA_RULE = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
GEMMA_4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "sliding_window": 24,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
GPT_OSS = {
    **EXPERTS,
    "head_dim": 64,
    "sliding_window": 24,
    "rope_parameters": {**YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
}
GRANITE_4 = {
    **GRANITE,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 192,
    "layer_types": ["mamba", "attention", "mamba", "mamba"],
    "mamba_n_heads": 4,
    "mamba_d_head": 64,
    "mamba_d_state": 32,
    "position_embedding_type": "nope",
}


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
    "qwen3.5": ("qwen3_5_text", DELTA_RULE),
    "qwen3.5-moe-mtp": (
        "qwen3_5_moe_text",
        {
            **DELTA_RULE,
            "num_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 96,
            "mtp_num_hidden_layers": 1,
        },
    ),
    "gemma4-small": (
        "gemma4_text",
        {
            **GEMMA_4,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        {
            **GEMMA_4,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", GPT_OSS),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "conv", "full_attention", "conv"],
            "block_multiple_of": 32,
            "intermediate_size": 300,
        },
    ),
    "granite4-dense": (
        "granitemoehybrid",
        {**GRANITE_4, "layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
    ),
    "granite4-hybrid": ("granitemoehybrid", GRANITE_4),
    "granite4-hybrid-moe": ("granitemoehybrid", {**GRANITE_4, **EXPERTS, "intermediate_size": 64}),
}
FOUR_BIT_FLOATS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weights(name, shape, family):
    """Matrices are exact in q8_0, so that a conversion loses nothing."""
    noise = torch.rand(shape) - 0.5
    if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        # Its scores are not divided by the root of the head size, and its published weights make up for that here.
        return (1 + noise) / shape[0] ** 0.25
    if "norm" in name or "scale" in name or "scalar" in name:
        is_zero_centred = family.startswith(("gemma3", "qwen3.5")) and "linear_attn" not in name
        return noise + (not is_zero_centred)
    if name.endswith("A_log"):
        return 6 * noise - 2
    if name.endswith("sinks"):
        return 8 * noise
    if len(shape) == 1 or name.endswith("bias") or shape[-1] < 32:
        return noise
    is_transposed = family.startswith("gpt-oss") and "experts" in name
    levels = torch.randint(-127, 128, shape).float()
    (levels.mT if is_transposed else levels)[..., ::32] = 127
    # Some of gpt-oss's gates are to pass the limit of its activation.
    is_large = is_transposed and "gate_up" in name
    # These outputs would otherwise swamp the residual stream, and q8_0's noise in them would hide a small fault.
    if name.endswith("linear_attn.out_proj.weight"):
        return levels / 16384
    is_small = is_transposed or name.endswith("conv.out_proj.weight")
    return levels / (256 if is_large else 4096 if is_small else 512 if "q_proj" in name else 1024)


def quantize_experts(model):
    """Gives the experts values that MXFP4 has, and returns their tensors as gpt-oss is published."""
    stored = {}
    for key, weights in model.named_parameters():
        if "experts" in key and "bias" not in key:
            count, inputs, outputs = weights.shape
            codes = torch.randint(0, 16, (count, outputs, inputs // 32, 32))
            exponents = torch.randint(121, 124, codes.shape[:-1]) - 3 * ("down" in key)
            weights.copy_((FOUR_BIT_FLOATS[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(-2).mT)
            stored[key] = None
            stored[key + "_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
            stored[key + "_scales"] = exponents.to(torch.uint8)
    return stored


def prediction_layer(tensors):
    """transformers leaves out the tensors for multi-token prediction, which published checkpoints have."""
    last = {key.replace("model.layers.3.", "mtp.layers.0."): value for key, value in tensors.items()}
    layer = {key: value.clone() for key, value in last.items() if key.startswith("mtp.")}
    width = SHAPE["hidden_size"]
    norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    return {
        **layer,
        **{f"mtp.{name}.weight": torch.rand(width) for name in norms},
        "mtp.fc.weight": torch.rand(width, 2 * width),
    }


def make_as_published(name, checkpoint, changed_tensors):
    config = json.loads((checkpoint / "config.json").read_text())
    tensors = safetensors.torch.load_file(checkpoint / "model.safetensors")
    if name.startswith("granite4"):
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [older.get(kind, kind) for kind in config["layer_types"]]
    if name.endswith("mxfp4"):
        config["quantization_config"] = {"quant_method": "mxfp4"}
    tensors = {**tensors, **changed_tensors, **(prediction_layer(tensors) if name.endswith("mtp") else {})}
    kept = {key: value.clone() for key, value in tensors.items() if value is not None}
    safetensors.torch.save_file(kept, checkpoint / "model.safetensors")
    (checkpoint / "config.json").write_text(json.dumps(config))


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
    for module, converter in [("gemma", "Gemma4Model"), ("granite", "GraniteHybridModel")]:
        getattr(importlib.import_module(f"conversion.{module}"), converter).set_vocab = lambda self: (
            self._set_vocab_gpt2()
        )
    for name, (model_type, settings) in FAMILIES.items():
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(model_type, **{**SHAPE, **settings})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        with torch.no_grad():
            scalars = [(key, buffer) for key, buffer in model.named_buffers() if "layer_scalar" in key]
            for key, weights in [*model.named_parameters(), *scalars]:
                weights.copy_(random_weights(key, weights.shape, name))
            changed_tensors = quantize_experts(model) if name.endswith("mxfp4") else {}
            if name == "qwen2-large-bias":
                # As in its published weights: hundreds, in dimensions that hardly turn.
                model.model.layers[0].self_attn.k_proj.bias[[15, 31, 46]] = torch.tensor(
                    [300.0, -200.0, 400.0]
                )
            scores = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        checkpoint = folder / name
        model.save_pretrained(checkpoint)
        tokenizer.save_pretrained(checkpoint)
        make_as_published(name, checkpoint, changed_tensors)
        (checkpoint / "scores.json").write_text(json.dumps([tokens, scores.tolist()]))
        sys.argv[1:] = [str(checkpoint), "--outtype", "f32", "--outfile", str(checkpoint / "theirs.gguf")]
        sys.argv += ["--no-mtp"] * (name == "qwen3.5")
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    print(json.dumps(list(FAMILIES)))


main(*map(Path, sys.argv[1:]))
