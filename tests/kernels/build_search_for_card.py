"""Builds every kernel of `fxinject::choose` for a card, without that card. Prints each variant's name once.

python -m tests.kernels.build_search_for_card H100
"""

import itertools
import sys

import torch
from triton.runtime.jit import JITFunction

from fxinject.triton_kernels import choose_kernel
from fxinject.triton_kernels.card import KNOWN_CARDS
from tests.kernels.build_for_card import pretend_to_have

VOCABULARY = 50257


def make_calls():
    def empty(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    for (rows, capacity), sieve in itertools.product([(1, 16), (64, 333)], [None, "", "top_k", "top_p"]):
        logits, scores = (empty(dtype, rows, VOCABULARY) for dtype in (torch.bfloat16, torch.float32))
        tokens, state = empty(torch.int64, rows, capacity), empty(torch.int64, 256)
        marks, noise = empty(torch.uint8, VOCABULARY), None if sieve is None else scores
        choose_kernel.launch(logits, tokens, state, marks, scores, state, noise, sieve or "", rows > 1)


if __name__ == "__main__":
    pretend_to_have(KNOWN_CARDS[sys.argv[1]])
    run, built = JITFunction.run, set()
    JITFunction.run = lambda *args, **kwargs: built.add(run(*args, **{**kwargs, "warmup": True}))
    make_calls()
    print(*sorted(each.name for each in built))
