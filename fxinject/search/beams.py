"""Beam search as tensor operations of fixed shape, with the length on the device.

The three `topk` calls have the shapes and values that transformers' have, so ties fall the same way.
"""

from typing import Self

import torch
from torch import Tensor

from ..triton_kernels.score import score
from ..triton_kernels.search_state import Mark, State, field
from .base import Search
from .rules import Kind, Rules

_OUT = -1e9
"""Added to a score to rule it out. Results show it when too few beams finish."""


def _ruled_out(scores: Tensor, where: Tensor) -> Tensor:
    return scores.add(where, alpha=_OUT)


class BeamSearch(Search):
    origins: Tensor

    def __init__(
        self, kind: Kind, rows: int, capacity: int, vocabulary: int, device: torch.device | str
    ) -> None:
        super().__init__(kind, rows, vocabulary, device)
        shape = (rows // kind.beams, kind.beams)
        self._now = {name: field(self._state, name) for name in State._fields}
        # The running beams, then the best finished ones: a step reorders both with one gather.
        self._sequences = self._state.new_zeros((2 * rows, capacity))
        self._lineages = torch.zeros_like(self._sequences, dtype=torch.int32)
        self.tokens, self.origins = self._sequences[:rows], self._lineages[:rows]

        self._running_scores, self._best_scores = (self.scores.new_zeros(shape) for _ in range(2))
        self._best_lengths, self._parents = (self._state.new_zeros(shape) for _ in range(2))
        self._is_finished = torch.zeros(shape, dtype=torch.bool, device=device)
        self._is_settled = self._is_finished.new_zeros((shape[0], 1))
        self._is_live = self._is_finished.new_zeros(1)

        self._running_rows, self._best_rows = torch.arange(2 * rows, device=device).view(2, *shape)
        self._own_rows = torch.arange(2 * rows, dtype=torch.int32, device=device)[:, None] % rows
        self._ranks = torch.arange(kind.candidates, device=device)
        self._is_leading = self._ranks < kind.beams
        self._first_scores = _ruled_out(self.scores.new_zeros(kind.beams), self._ranks[: kind.beams] > 0)

    def start(self, rules: Rules, input_ids: Tensor) -> None:
        super().start(rules, input_ids)
        self._sequences[len(self.tokens) :] = self.tokens
        self._lineages.copy_(self._own_rows)
        self._running_scores.copy_(self._first_scores)  # The beams start alike, so only the first counts.
        self._best_scores.fill_(_OUT)
        self._is_live.fill_(True)
        for each in (self._best_lengths, self._is_finished, self._is_settled):
            each.zero_()

    def choose(self, logits: Tensor) -> None:
        now, live, beams, vocabulary = self._now, self._is_live, self.kind.beams, self.scores.shape[1]
        position = self.newest[None] + 1
        length = position + 1
        generated = length[0] - now["prompt"]  # As a 0-d tensor, its float64 powers leave scores float32.

        chances = self._without_source_grams(logits.float().log_softmax(1))
        score(chances, self.tokens, self._state, self._marks, self.scores)
        totals = self.scores + self._running_scores.view(-1, 1)
        totals, places = totals.view(-1, beams * vocabulary).topk(self.kind.candidates)
        parents, ids = places // vocabulary + self._running_rows[:, :1], places % vocabulary
        stops = (self._marks.take(ids) & Mark.STOPS).logical_or(length >= now["max_length"])

        running_scores, going = _ruled_out(totals, stops).topk(beams)
        self._running_scores.copy_(running_scores)
        torch.where(live, parents.gather(1, going), self._parents, out=self._parents)
        kept = self._keep_best(totals, stops, generated)

        # A sequence that had finished before gets some valid id, beyond its length.
        appended = torch.cat([ids.gather(1, going), ids.gather(1, (kept - beams).clamp(min=0))]).view(-1, 1)
        appended = appended.where(live, self._sequences.index_select(1, position))

        is_over = self._settle(generated) | stops.all()
        now["end"].add_((length * (live & is_over))[0])
        live &= ~is_over
        # The last step leaves the running beams alone, since the model may yet repeat its step on them.
        running = self._parents.where(live, self._running_rows)
        sources = torch.cat([running, torch.cat([self._best_rows, parents], 1).gather(1, kept)]).flatten()
        self._sequences.copy_(self._sequences.index_select(0, sources))
        self._sequences.index_copy_(1, position, appended)
        self._lineages.copy_(self._lineages.index_select(0, sources))
        self._lineages.index_copy_(1, position, self._own_rows)
        self.newest.add_(live[0])
        self._board[0].copy_(now["end"], non_blocking=True)

    def _keep_best(self, totals: Tensor, stops: Tensor, generated: Tensor) -> Tensor:
        """Lets the candidates that stop compete with the best so far. Returns places among [best, new]."""
        finishes = stops & self._is_leading
        offers = totals / generated ** self._now["length_penalty"]
        is_full = self._is_finished.all(1, keepdim=True).logical_and(self._now["stops_when_full"])
        for reason in (is_full, self._is_settled, ~finishes):
            offers = _ruled_out(offers, reason)
        scores, kept = torch.cat([self._best_scores, offers], 1).topk(self.kind.beams)
        kept = kept.where(self._is_live, self._ranks[: self.kind.beams])
        torch.where(self._is_live, scores, self._best_scores, out=self._best_scores)
        for old, new in ((self._best_lengths, generated.expand_as(stops)), (self._is_finished, finishes)):
            torch.gather(torch.cat([old, new], 1), 1, kept, out=old)
        return kept

    def _settle(self, generated: Tensor) -> Tensor:
        """Notes the prompts whose running beams can no longer win. Returns whether the search may end."""
        now = self._now
        hope = self._running_scores[:, :1] / generated.maximum(now["horizon"]) ** now["length_penalty"]
        to_beat = self._best_scores.amin(1, keepdim=True).masked_fill(~self._is_finished, _OUT)
        self._is_settled |= ~(hope > to_beat).any(1, keepdim=True)
        return self._is_settled.all() | self._is_finished.all().logical_and(now["stops_when_full"])

    def continue_from(self, smaller: Self) -> None:
        self._lineages.copy_(self._own_rows)
        super().continue_from(smaller)

    def _progress(self) -> list[Tensor]:
        return [
            *(self._state, self._sequences, self._lineages, self._parents, self._running_scores),
            *(self._best_scores, self._best_lengths, self._is_finished, self._is_settled, self._is_live),
        ]

    def final_origins(self) -> Tensor:
        """The rows that hold the keys of transformers' final cache: [rows, final length - 1]."""
        return self.origins[self._parents.flatten(), : self._final_length() - 1]

    def result(self) -> dict[str, Tensor]:
        self._final_length()
        prompt, returned = self._prompt, self._rules.returned
        rows, lengths = (each[:, :returned].flatten() for each in (self._best_rows, self._best_lengths))
        longest = int(lengths.max())
        is_beyond = torch.arange(longest, device=rows.device) >= lengths[:, None]
        sequences = self._sequences[rows, : prompt + longest]
        sequences[:, prompt:].masked_fill_(is_beyond, self._rules.filler)
        # A token was chosen from the logits of the row that holds the key before it.
        chosen_from = self._lineages[rows, prompt - 1 : prompt - 1 + longest]
        return {
            "sequences": sequences,
            "sequences_scores": self._best_scores[:, :returned].flatten().clone(),
            "beam_indices": chosen_from.masked_fill(is_beyond, -1),
        }
