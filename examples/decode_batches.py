"""Decodes batches of several sizes in turn, on llama-cpp-python 0.2.18.

harness watch -- python examples/decode_batches.py MODEL.gguf
"""

import ctypes
import sys

from llama_cpp import Llama


def main(model: str) -> None:
    marks = ctypes.CDLL(None)
    llama = Llama(model, n_ctx=4096, n_batch=4096, n_threads_batch=2, verbose=False)
    marks.plateau_call(b"load", 0)
    for tokens in [1000, 1000, 500, 1500, 1500, 2000, 1000, 2000]:
        llama._ctx.kv_cache_clear()
        llama._batch.set_batch([100] * tokens, n_past=0, logits_all=False)
        llama._ctx.decode(llama._batch)
        marks.plateau_call(b"decode", tokens)


if __name__ == "__main__":
    main(sys.argv[1])
