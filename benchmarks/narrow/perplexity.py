"""What each format costs a trained model.

Weights are narrowed in `--dtype`: ours by a compiled call with the option. All arithmetic is then float32 on
the widened weights, so that the figures show only what the weights have lost.
"""

from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..cases import OURS
from ..models import DEVICE
from ..tables import heading, row
from .cases import BITS, TORCHAO_FORMATS, WHOLE
from .weights import narrows_of, rounded_by_torchao, twin_of

_COLUMNS = ("Weights", "Bits a weight", "Perplexity", "Against whole", "KL divergence")


def _windows(options: Namespace) -> Tensor:
    """Spread evenly over the text."""
    text = Path(options.text).read_text("utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(options.trained)(text).input_ids, device=DEVICE)
    length = min(options.prompt or (32 if options.tiny else 512), len(tokens))
    windows = tokens.unfold(0, length, length)
    return windows[:: max(1, len(windows) // options.windows)][: options.windows]


def _bytes_of(model: Any) -> int:
    return sum(each.nbytes for each in model.parameters())


def _by_the_option(model: Any, kind: str, tokens: Tensor) -> tuple[Any, int, str]:
    """The widened model, the narrow one's bytes, and a note."""
    hollow, twin, size = twin_of(model), twin_of(model), _bytes_of(model)
    torch.compile(hollow, backend=OURS, options={"weights": kind})(tokens[None, :8], use_cache=False)
    whole, narrows = 0, narrows_of(hollow)
    for name, narrow in narrows.items():
        weight = twin.get_parameter(name)
        weight.data = narrow.widened(weight)
        whole += weight.nbytes
    note = f"{kind} takes {whole / size:.1%} of the weights"
    if kind == "lossless" and narrows:
        escapes = torch.cat([each.scales[..., 1:].count_nonzero(-1).flatten() for each in narrows.values()])
        note += (
            f"; one in {whole / 2 / escapes.sum():,.0f} is an escape, and a row has at most {escapes.max()}"
        )
    return twin, size - whole + sum(each.codes.nbytes + each.scales.nbytes for each in narrows.values()), note


def _by_torchao(model: Any, kind: str, spared: Collection[nn.Module]) -> tuple[Any, int]:
    """Like `quantize_`, this unties the head and leaves the table whole. Unlike it, this takes `Conv1D`."""
    twin, size = twin_of(model), 0
    for original, layer in zip(model.modules(), twin.modules(), strict=True):
        if isinstance(layer, nn.Linear | Conv1D) and original not in spared:
            is_transposed = isinstance(layer, Conv1D)
            values, stored = rounded_by_torchao(layer.weight.T if is_transposed else layer.weight, kind)
            layer.weight = nn.Parameter(values.T if is_transposed else values)
            size += stored - values.nbytes
    return twin, size + _bytes_of(twin)


@torch.no_grad()
def perplexity(options: Namespace) -> Iterator[str]:
    """The table's lines, as they become known."""
    model = hf.AutoModelForCausalLM.from_pretrained(options.trained, dtype=options.dtype).to(DEVICE)
    windows, notes = _windows(options), []

    def predictions(twin: Any) -> Iterator[Tensor]:
        twin.float()
        return (twin(each[None, :-1], use_cache=False).logits[0].log_softmax(-1) for each in windows)

    def line(name: str, own: Iterator[Tensor], size: int) -> str:
        figures = [
            (
                F.nll_loss(ours, tokens),
                F.nll_loss(whole, tokens),
                F.kl_div(ours, whole, reduction="batchmean", log_target=True),
            )
            for ours, whole, tokens in zip(own, expected, windows[:, 1:], strict=True)
        ]
        loss, whole_loss, divergence = torch.tensor(figures, dtype=torch.float64).T
        change = loss - whole_loss
        against = (
            f"{change.mean().expm1():+.2%} ± {change.mean().exp() * change.std() / len(change) ** 0.5:.2%}"
        )
        bits = f"{8 * size / model.num_parameters():.2f}"
        return row(name, bits, f"{loss.mean().exp():.3f}", against, f"{divergence.mean():.5f}")

    text = options.text or "Python's pydoc topics"
    yield heading(
        f"perplexity: {options.trained}, {len(windows)} x {windows.shape[1]} tokens of {text}", *_COLUMNS
    )
    expected = list(predictions(twin_of(model)))
    yield line(WHOLE, iter(expected), _bytes_of(model))
    for kind in (each for each in BITS if each in options.formats):
        twin, size, note = _by_the_option(model, kind, windows[0])
        notes.append(f"{note}.")
        yield line(kind, predictions(twin), size)
        if kind in TORCHAO_FORMATS and "torchao" in options.against:
            for suffix, spared in {"": [], ", head whole": [model.get_output_embeddings()]}.items():
                twin, size = _by_torchao(model, kind, spared)
                yield line(f"torchao {kind}{suffix}", predictions(twin), size)
    yield from (
        "",
        "± is the standard error over the windows. Bits count all parameters, and padding.",
        *notes,
    )
