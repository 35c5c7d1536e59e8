"""Prints what transformers makes of varied texts with each encoder: published ones, and random ones that it writes with
llama.cpp's conversion of each.

usage: encoders.py LLAMA_CPP_SOURCE TEXT FOLDER
"""

import importlib
import json
import runpy
import sys
from pathlib import Path

import huggingface_hub
import torch
import transformers

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES = [
    "How many people live in Berlin?",
    "why does my python service leak memory",
    "the price of corn in Rome",
]
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "An lru_cache without maxsize keeps every result, so the process grows with each new key.",
    "def add(a, b):\n\treturn a + b  # sums\r\n",
    "Größe, déjà vu, İstanbul, ΟΔΥΣΣΕΥΣ, ﬁne ①② Ｗｉｄｅ…",
    "柏林有多少人口？東京は日本の首都です。서울은 한국의 수도입니다.",
    "Сколько людей живёт в Берлине? كم عدد سكان برلين؟ बर्लिन में कितने लोग रहते हैं?",
    "  spaces   everywhere \u00a0 and a zero\u200bwidth one ",
    "emoji 🦙🎉 and https://example.com/a?b=c&d=1 and $4.99 + 20%",
    "a" * 150 + " pneumonoultramicroscopicsilicovolcanoconiosis",
    "x",
    "?",
    "not",
]
SHAPE = {"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}


def embeddings(model, tokenizer, texts, pooling):
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    vectors = [state.mean(0) if pooling == "mean" else state[0] for state in states]
    return {"embeddings": torch.nn.functional.normalize(torch.stack(vectors)).tolist()}


def scores(model, tokenizer, texts):
    def logit(query, text):
        return model(**tokenizer(query, text, return_tensors="pt")).logits.item()

    return {"scores": [[logit(query, text) for text in texts] for query in QUERIES]}


def randomized(model):
    for name, weights in model.named_parameters():
        noise = torch.rand(weights.shape) - 0.5
        weights.copy_(noise + 1 if "norm" in name.lower() and "weight" in name else noise / 4)
    return model.eval()


def save(model, tokenizer, folder, pooling=None):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if pooling:
        (folder / "modules.json").write_text(
            '[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
        )
        (folder / "1_Pooling").mkdir()
        modes = {"pooling_mode_mean_tokens": pooling == "mean", "pooling_mode_cls_token": pooling == "cls"}
        (folder / "1_Pooling/config.json").write_text(json.dumps(modes))


def convert(source, checkpoint, out):
    sys.argv[1:] = [str(checkpoint), "--outtype", "f16", "--outfile", str(out)]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    return str(out)


def qwen3_reranker(source, text, folder, texts):
    """Its score is computed as the model's card says, on a vocabulary that is made here."""
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = [text.read_text(), *["yes", "no"] * 500]
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(
        words, 600, new_special_tokens=marks[1:], show_progress=False
    )
    config = transformers.Qwen3Config(
        **SHAPE, vocab_size=600, head_dim=32, num_key_value_heads=2, tie_word_embeddings=True
    )
    model, checkpoint = randomized(transformers.Qwen3ForCausalLM(config)), folder / "Qwen3-Reranker"
    save(model, tokenizer, checkpoint)
    theirs = convert(source, checkpoint, folder / "qwen3-reranker.gguf")
    template = (
        importlib.import_module("gguf").GGUFReader(theirs).fields["tokenizer.chat_template.rerank"].contents()
    )

    def probability(query, text):
        logits = model(**tokenizer(template.format(query=query, document=text), return_tensors="pt")).logits[
            0, -1
        ]
        return logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()

    return {
        "models": [str(checkpoint), theirs],
        "scores": [[probability(query, text) for text in texts] for query in QUERIES],
    }


def main(source, text, folder):
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    # The converter knows only published vocabularies.
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    play = text.read_text()
    texts, cases = [*TEXTS, play[:80], play[80:400], play[400:1400]], []
    word_piece, unigram = (
        transformers.AutoTokenizer.from_pretrained(name) for name in [MINI_LM, MULTILINGUAL]
    )

    def add(models, tokenizer, results):
        cases.append({"models": list(map(str, models)), "tokens": tokenizer(texts).input_ids, **results})

    wanted = ["config.json", "modules.json", "1_Pooling/*", "model.safetensors", "tokenizer*", "vocab.txt"]
    theirs = convert(
        source, huggingface_hub.snapshot_download(MINI_LM, allow_patterns=wanted), folder / "mini.gguf"
    )
    add(
        [f"hf:{MINI_LM}", theirs],
        word_piece,
        embeddings(transformers.AutoModel.from_pretrained(MINI_LM), word_piece, texts, "mean"),
    )
    add(
        [f"hf:{MULTILINGUAL}"],
        unigram,
        embeddings(transformers.AutoModel.from_pretrained(MULTILINGUAL), unigram, texts, "mean"),
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CROSS_ENCODER)
    add([f"hf:{CROSS_ENCODER}"], tokenizer, scores(model, tokenizer, texts))

    unigram = transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    config = transformers.XLMRobertaConfig(
        **SHAPE, vocab_size=len(unigram), max_position_embeddings=514, type_vocab_size=1, num_labels=1
    )
    model, checkpoint = randomized(transformers.XLMRobertaModel(config)), folder / "xlm-roberta"
    save(model, unigram, checkpoint, "cls")
    add([checkpoint], unigram, embeddings(model, unigram, texts, "cls"))
    model, checkpoint = (
        randomized(transformers.XLMRobertaForSequenceClassification(config)),
        folder / "xlm-roberta-reranker",
    )
    save(model, unigram, checkpoint)
    add([checkpoint], unigram, scores(model, unigram, texts))

    config = transformers.NomicBertConfig(**SHAPE, vocab_size=len(word_piece))
    model, checkpoint = randomized(transformers.NomicBertModel(config)), folder / "nomic-bert"
    save(model, word_piece, checkpoint, "mean")
    add([checkpoint], word_piece, embeddings(model, word_piece, texts, "mean"))
    cases.append(qwen3_reranker(source, text, folder, texts))
    print(json.dumps({"texts": texts, "queries": QUERIES, "cases": cases}))


main(*map(Path, sys.argv[1:]))
