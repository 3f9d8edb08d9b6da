"""What follows a product: biases, gate and formula, in the product's kernel or as a launch of their own."""

import triton
import triton.language as tl

from .access import evaluate, is_present, load, load_operands, store
from .chaining_kernel import release_next, wait_for_previous
from .formula_kernel import triton_function
from .plan import Plan, Slot
from .tiles import ceil_div, lanes_for


@triton.jit
def load_biases(
    biases: tl.tuple, section: tl.tensor, columns: tl.tensor, width: tl.tensor, GATED: tl.constexpr
) -> tl.tuple:
    bias = tl.full((1, 1), -0.0, tl.float32)  # Unlike 0.0, the compiler may drop it from a sum.
    up_bias = bias
    for number in tl.static_range(len(biases)):
        if is_present(biases[number][0]):
            if GATED and number == 1:
                up_bias = load(biases[1], (columns[None, :],), (width,)).to(tl.float32)
            else:
                wanted = tl.where(section == number, width, 0)
                bias += load(biases[number], (columns[None, :],), (wanted,)).to(tl.float32)
    return bias, up_bias


@triton.jit
def apply_epilogue(
    products: tl.tuple, biases: tl.tuple, loaded: tl.tuple, EPILOGUE: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    value = products[0] + biases[0]
    if EPILOGUE is not None:
        value = evaluate(EPILOGUE, (value, products[1] + biases[1]) if GATED else (value,), loaded)
    return value


@triton.jit
def _piece_of(block: tl.tensor, PIECE: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """One of 1, 2, 4, ... runs of columns. Each thread keeps the elements that it has."""
    if PIECES == 1 or block.shape[1] == 1:
        return block
    else:
        halves = tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        return _piece_of(left if PIECE < PIECES // 2 else right, PIECE % (PIECES // 2), PIECES // 2)


@triton.jit
def finished_piece(
    products: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    index: tl.tuple,
    limits: tl.tuple,
    EPILOGUE: tl.constexpr,
    GATED: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tensor:
    """The result at `index`, which is that piece of the block. A large block at once would spill."""
    pieces = _piece_of(products[0], PIECE, PIECES), _piece_of(products[1], PIECE, PIECES)
    added = _piece_of(biases[0], PIECE, PIECES), _piece_of(biases[1], PIECE, PIECES)
    return apply_epilogue(pieces, added, load_operands(operands, index, limits), EPILOGUE, GATED)


@triton.jit
def _sum_of_splits(
    products: tl.tuple,
    index: tl.tuple,
    limits: tl.tuple,
    FIRST: tl.constexpr,
    APART: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Always in the same order, so that results repeat bit for bit."""
    total = tl.full((1, 1), -0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        offset = FIRST + split * APART
        total += load(products, (index[0], offset + index[1]), (limits[0], offset + limits[1])).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["height"])
def fxinject_linear_epilogue(
    products: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index, limits = (rows, columns), (height, WIDTH)
    wait_for_previous(CHAINED)
    loaded = load_operands(operands, index, limits)
    product = _sum_of_splits(products, index, limits, 0, 2 * WIDTH if GATED else WIDTH, SPLITS)
    up = _sum_of_splits(products, index, limits, WIDTH, 2 * WIDTH, SPLITS) if GATED else product
    store(result, index, limits, apply_epilogue((product, up), (-0.0, -0.0), loaded, EPILOGUE, GATED))


def plan_epilogue(
    plan: Plan, products: Slot, splits: int, operands: list[Slot], epilogue: str, result: Slot
) -> None:
    """`products` has its biases, and is laid out as in `linear_blocks_kernel.py`. It may be `result`."""
    height, width = result.shape
    columns = min(lanes_for(width), 128)
    # Split products are small, and need many programs. The others need many bytes in flight.
    rows = (512 if splits > 1 else 2048) // columns
    plan.launch(
        fxinject_linear_epilogue,
        ceil_div(height, rows) * ceil_div(width, columns),
        4,
        products=products.view(*products.shape),
        operands=[operand.broadcast(height, width) for operand in operands],
        result=result.view(height, width),
        height=height,
        WIDTH=width,
        GATED=products.shape[1] > splits * width,
        SPLITS=splits,
        EPILOGUE=triton_function(epilogue),
        ROWS=rows,
        COLUMNS=columns,
    )
