"""How the products of experts end: in an activation, or in the mix of a token's parts."""

import triton
import triton.language as tl

from .access import apply_formula, evaluate, load, locate, store


@triton.jit
def store_activated(
    result: tl.tuple,
    products: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    expert: tl.tensor,
    pairs: tl.tensor,
    first_column: tl.tensor,
    limits: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    product, up = products
    height, width = limits
    columns = first_column + tl.arange(0, product.shape[1])[None, :]
    if len(biases) > 0:
        product += load(biases[0], (expert, columns), (width,)).to(tl.float32)
    if len(biases) > 1:
        up += load(biases[1], (expert, columns), (width,)).to(tl.float32)
    if INTERLEAVED:
        product, up = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
        columns, width = first_column // 2 + tl.arange(0, product.shape[1])[None, :], width // 2
    if ACTIVATION is not None:
        inputs = (product, up) if GATED else (product,)
        product = apply_formula(ACTIVATION, inputs, operands, (pairs, columns), (height, width))
    store(result, (pairs, columns), (height, width), product)


@triton.jit
def store_mixed(
    result: tl.tuple,
    parts: tl.tensor,
    shares: tl.tensor,
    loaded: tl.tuple,
    index: tl.tuple,
    WIDTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`parts` has a row for each of a token's choices."""
    total = tl.sum(parts.to(tl.float32) * shares.to(tl.float32)[:, None], 0, keep_dims=True)
    if EPILOGUE is not None:
        total = evaluate(EPILOGUE, (total,), loaded)
    store(result, index, (WIDTH,), total)


@triton.jit
def experts_at(
    ids: tl.tuple, index: tl.tuple, CHOICES: tl.constexpr, EXPERTS: tl.constexpr, EARLY: tl.constexpr = False
) -> tl.tensor:
    """A column of experts, with -1 where there is none. Before the wait, L1 may still hold older ones."""
    pointer, inside = locate(ids, index, (CHOICES,))
    experts = tl.load(pointer, inside, other=-1, cache_modifier=".cg" if EARLY else "")
    return tl.where((experts >= 0) & (experts < EXPERTS), experts, -1).to(tl.int32)[:, None]
