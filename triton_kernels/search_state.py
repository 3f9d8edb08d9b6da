"""What a search keeps on the device, so that one recording serves every setting and step.

`state` is an int64 vector: the fields of `State`, floats as float64 bits, then two numbers a row. `marks`
has a byte of `Mark` bits for each token. `board` is host memory that the device writes: `State.end`, then
the tokens of the last `BOARD_STEPS` positions.
"""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BOARD_STEPS = 16

FAILED = 1 << 31
OUTCOME = (1 << 32) - 1
"""The bits of `State.end` that are zero until the search ends: its length, and `FAILED`."""


class Mark(enum.IntEnum):
    STOPS = 1
    BELOW_MIN_LENGTH = 2
    BELOW_MIN_NEW = 4
    FORCED_FIRST = 8
    FORCED_LAST = 16
    SUPPRESSED = 32
    SUPPRESSED_ONCE = 64


class State(NamedTuple):
    """Lengths count the prompt. The defaults leave the scores as they are."""

    newest: int = 0
    end: int = 0
    """The number of the call above `OUTCOME`, so that a late write from an earlier call is told apart."""
    max_length: int = 0
    pad: int = 0
    penalty: float = 1.0
    ngram: int = 0
    min_length: int = 0
    min_new_length: int = 0
    force_first_at: int = -1
    force_last_at: int = -1
    suppress_at: int = -1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    prompt: int = 0
    length_penalty: float = 1.0
    horizon: int = 0
    """The fewest new tokens that a running beam is assumed to reach."""
    stops_when_full: int = 0

    def pack(self, unpenalised: Sequence[int]) -> list[int]:
        words = struct.unpack(f"{FIELDS}q", struct.pack(_FORMAT, *self))
        return [*words, *(number for count in unpenalised for number in (0, count))]


FIELDS = len(State._fields)
_FORMAT = "".join("d" if isinstance(default, float) else "q" for default in State())


def unpack(state: Tensor) -> State:
    return State(*struct.unpack(_FORMAT, struct.pack(f"{FIELDS}q", *state[:FIELDS].tolist())))


def field(state: Tensor, name: str) -> Tensor:
    """A 0-d view, of the field's own type."""
    place = State._fields.index(name)
    return state.view(torch.float64 if _FORMAT[place] == "d" else torch.int64)[place]


def row_fields(state: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each row has finished, and how many of its first tokens the repetition penalty ignores."""
    return state[FIELDS::2], state[FIELDS + 1 :: 2]
