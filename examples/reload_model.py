"""Loads a model, evaluates one token and drops the model, again and again.

harness watch -- python examples/reload_model.py MODEL.gguf
"""

import ctypes
import gc
import sys

from llama_cpp import Llama


def main(model: str, rounds: int = 8) -> None:
    marks = ctypes.CDLL(None)
    for _ in range(rounds):
        llama = Llama(model, n_ctx=2048, n_batch=512, n_threads=1, verbose=False)
        llama.eval([1])
        del llama
        gc.collect()
        if hasattr(marks, "plateau_round"):
            marks.plateau_round()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
