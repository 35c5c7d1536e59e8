"""Embeds 1,000 sentences with MiniLM on plateau, ONNX Runtime and llama.cpp, in interleaved runs.

usage: python benches/embeddings.py PLATEAU MODEL.gguf MODEL.onnx tokenizer.json TEXT [LLAMA_EMBEDDING]
It needs numpy, onnxruntime and tokenizers. Errors are against ONNX Runtime in float32.
"""

import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

THREADS, RUNS, SENTENCES = 2, 5, 1000
# Seconds, and a vector of length 1 for each sentence.
Timed = tuple[float, np.ndarray]


def on_plateau(port: int, sentences: list[str]) -> Timed:
    body = json.dumps({"input": sentences, "encoding_format": "float"}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/embeddings", body, {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    answer = urllib.request.urlopen(request).read()
    return time.perf_counter() - start, np.array([item["embedding"] for item in json.loads(answer)["data"]])


def on_onnx_runtime(
    session: onnxruntime.InferenceSession, tokenizer: Tokenizer, batch: int, sentences: list[str]
) -> Timed:
    """Sentences of about one length share a batch, as in sentence-transformers."""
    start = time.perf_counter()
    ids = [encoding.ids for encoding in tokenizer.encode_batch(sentences)]
    order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
    vectors = np.zeros((len(ids), 384), np.float32)
    for first in range(0, len(ids), batch):
        chosen = order[first : first + batch]
        tokens = np.array([ids[index] + [0] * (len(ids[chosen[-1]]) - len(ids[index])) for index in chosen])
        mask = (tokens > 0).astype(np.int64)
        states = session.run(None, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask})[
            0
        ]
        vectors[chosen] = np.einsum("btd,bt->bd", states, mask.astype(np.float32))
    return time.perf_counter() - start, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def on_llama_cpp(program: str, model: str, sentences: list[str]) -> Timed:
    """By its own clock, which leaves out loading and tokenising."""
    with tempfile.NamedTemporaryFile("w") as file:
        print("\n".join(sentences), end="", file=file, flush=True)
        options = [
            "-t",
            str(THREADS),
            "-b",
            "512",
            "-c",
            "512",
            "--embd-output-format",
            "array",
            "--perf",
            "-lv",
            "4",
        ]
        done = subprocess.run(
            [program, "-m", model, "-f", file.name, *options], capture_output=True, text=True, check=True
        )
    milliseconds = re.findall(r"prompt eval time = +([\d.]+)", done.stderr)[0]
    return float(milliseconds) / 1000, np.array(json.loads(done.stdout))


def compare(runners: dict[str, Callable[[list[str]], Timed]], sentences: list[str]) -> None:
    runs = [{name: run(sentences) for name, run in runners.items()} for _ in range(RUNS)]
    reference = runs[0]["ONNX Runtime, batches of 32"][1]
    for name in runners:
        seconds = statistics.median(run[name][0] for run in runs)
        error = np.linalg.norm(runs[0][name][1] - reference, axis=1).max()
        print(f"{name:30}{len(sentences) / seconds:8.0f} sentences/s, largest error {error:.4f}")


def main(
    plateau: str, gguf: str, onnx: str, tokenizer_file: str, text: str, llama_cpp: str | None = None
) -> None:
    found = re.split(r"(?<=[.!?]) ", " ".join(Path(text).read_text().split()))
    sentences = [f"{index + 1}. {found[index % len(found)][:400]}" for index in range(SENTENCES)]
    settings = json.loads(Path(tokenizer_file).read_text()) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    print(sum(len(encoding.ids) for encoding in tokenizer.encode_batch(sentences)), "tokens")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(onnx, options)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    runners: dict[str, Callable[[list[str]], Timed]] = {"plateau": partial(on_plateau, port)}
    runners |= {
        f"ONNX Runtime, batches of {n}": partial(on_onnx_runtime, session, tokenizer, n) for n in (8, 32)
    }
    if llama_cpp:
        runners["llama.cpp"] = partial(on_llama_cpp, llama_cpp, gguf)
    with subprocess.Popen(
        [plateau, "serve", "-m", gguf, "-t", str(THREADS), "--port", str(port)], stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            compare(runners, sentences)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
