"""The Triton side of `fxinject::routing`. One warp takes a token, so no reduction needs shared memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import load, store
from .card import dot_precision
from .chaining_kernel import release_next, wait_for_previous
from .formula_kernel import triton_function
from .linear_kernel import plan_linear
from .linear_routes import POINTERS
from .plan import Plan, Slot
from .runner import run
from .score_kernel import order_of

_LEAST = tl.constexpr(-(2**31))
_MOST = tl.constexpr(2**31 - 1)


@triton.jit
def _places(values: tl.tensor, exist: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each value's place among the largest, or `COUNT`. As in `topk`, NaN leads; of equals, the first."""
    keys = tl.where(exist, order_of(values), _LEAST)  # A warp reduces integers in one instruction.
    lanes, places = tl.arange(0, values.shape[0]), tl.full(values.shape, COUNT, tl.int32)
    for place in range(COUNT):
        is_best = lanes == tl.min(tl.where(keys == tl.max(keys, 0), lanes, _MOST), 0)
        places, keys = tl.where(is_best, place, places), tl.where(is_best, _LEAST, keys)
    return places


@triton.jit
def _softmax(values: tl.tensor, exist: tl.tensor) -> tl.tensor:
    values = tl.where(exist, values, -float("inf"))
    powers = tl.exp(values - tl.max(values, 0))
    return powers / tl.sum(powers, 0)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, exist: tl.tensor, GROUPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    grouped = tl.reshape(tl.where(exist, merits, -float("inf")), (merits.shape[0] // SPAN, SPAN))
    worths, leaders = tl.max(grouped, 1, return_indices=True)
    if GROUPS[2] == 2:
        worths += tl.max(tl.where(tl.arange(0, SPAN)[None, :] == leaders[:, None], -float("inf"), grouped), 1)
    is_kept = _places(worths, tl.arange(0, worths.shape[0]) < GROUPS[0], GROUPS[1]) < GROUPS[1]
    return tl.reshape(tl.broadcast_to(is_kept[:, None], grouped.shape), merits.shape)


@triton.jit
def fxinject_routing(
    logits: tl.tuple,
    bias: tl.tuple,
    shares: tl.tuple,
    ids: tl.tuple,
    EXPERTS: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    FILL: tl.constexpr,
    CHOICES: tl.constexpr,
    FORMULA: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    MEMBERS: tl.constexpr = EXPERTS // GROUPS[0]
    SPAN: tl.constexpr = triton.next_power_of_2(MEMBERS)
    token, lanes = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GROUPS[0]) * SPAN)
    experts = tl.where(lanes % SPAN < MEMBERS, lanes // SPAN * MEMBERS + lanes % SPAN, EXPERTS)
    exist = experts < EXPERTS
    wait_for_previous(CHAINED)
    scores = load(logits, (token, experts), (EXPERTS,)).to(tl.float32)
    if SCORING == "softmax":
        scores = _softmax(scores, exist)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    merits = scores
    if bias is not None:
        merits += load(bias, (experts,), (EXPERTS,)).to(tl.float32)
    if GROUPS[1] < GROUPS[0]:
        merits = tl.where(_in_best_groups(merits, exist, GROUPS, SPAN), merits, float(FILL))
    places = _places(merits, exist, CHOICES)
    chosen = merits if bias is None else scores
    if SCORING == "late softmax":
        chosen = _softmax(chosen, places < CHOICES)
    total = tl.sum(tl.where(places < CHOICES, chosen, 0.0), 0, keep_dims=True)
    store(shares, (token, places), (CHOICES,), FORMULA((chosen, total)))
    store(ids, (token, places), (CHOICES,), experts)


def plan_routing(
    plan: Plan,
    inputs: list[Slot],
    weights: list[Slot],
    biases: list[Slot],
    scoring: str,
    groups: tuple[int, ...],
    fill: str,
    choices: int,
    formula: str,
    dtype: torch.dtype,
) -> None:
    if weights:  # Products of half-precision numbers are exact in float32, so neither needs widening.
        how = dot_precision(weights[0].dtype), POINTERS  # cuBLAS would round the logits to half precision.
        plan_linear(
            plan,
            inputs,
            weights,
            [],
            [],
            [],
            [],
            (),
            "",
            torch.float32,
            "",
            False,
            False,
            weights[0].dtype,
            *how,
        )
        inputs = plan.results
    (logits,) = inputs
    tokens, experts = logits.shape
    shares, ids = plan.results = [plan.empty((tokens, choices), each) for each in (dtype, torch.int64)]
    plan.launch(
        fxinject_routing,
        tokens,
        1,
        logits=logits.view(tokens, experts).scattered(),
        bias=biases[0].view(experts).scattered() if biases else None,
        shares=shares.view(tokens, choices).scattered(),
        ids=ids.view(tokens, choices).scattered(),
        EXPERTS=experts,
        SCORING=scoring,
        GROUPS=groups or (1, 1, 1),
        FILL=fill,
        CHOICES=choices,
        FORMULA=triton_function(formula),
    )


def launch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, scoring: str, groups: list[int], *settings: object
) -> list[Tensor]:
    optional = ([] if each is None else [each] for each in (weight, bias))
    return run(plan_routing, ((x,), *optional), scoring, tuple(groups), *settings)
