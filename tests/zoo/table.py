"""Writes the sweep's results as the page of supported models."""

import re
from collections import defaultdict

import transformers as hf

from tests.zoo.models import NAMES, generates

MOST_HELD = 2 / 3
_PAGE = """\
# Models

fxinject has no code for any model. This page is what `./run zoo` measured on every causal, masked and seq2seq
language model of transformers {transformers}, and on ViT, CLIP, DINOv2, Whisper and wav2vec2.

{summary}

Each type is built tiny, with random weights, and runs in float32 on the CPU, with the passes that a GPU has.
Logits must be within 1e-4 of eager's, relative to the largest, and tokens equal. Multimodal language models
get text only.

- **Attention, norms, MLPs:** how many fused in a forward call on a padded batch, of those that an eager call
  runs. The figure is the lower of SDPA and eager attention. A layer's routed experts are one MLP.
- **Loop:** whether a greedy `generate(use_cache=True)` decodes [on the device](usage.md#generate).
- **Two ranks:** the share of its layers' matrices that a rank holds in `generate()`, or in a forward call if
  it does not generate. A model counts as sharded up to {most_held:.0%}.
- **`tp_plan`:** whether every layer that transformers' own plan splits is split along the same axis. Some
  plans gather a layer's result at once, where fxinject keeps it in parts or leaves the layer whole.

## What falls short

These still give eager's results, unless the reason says otherwise.

{shortfalls}

## Not checked

{skipped}

## All types

{rows}
"""


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _title(name):
    model_type, kind = name.split("/")
    return (
        model_type
        if sum(each.startswith(f"{model_type}/") for each in NAMES) == 1
        else f"{model_type} ({kind})"
    )


def _by_reason(heading, pairs):
    groups = defaultdict(list)
    for name, *reason in pairs:
        groups[tuple(reason)].append(_title(name))
    return _table(
        [*heading, "Types"], ([*reason, ", ".join(names)] for reason, names in sorted(groups.items()))
    )


def _counts(forwards, rule):
    """How many fused, and how many there are."""

    def count(result):
        there, fused = (defaultdict(int, result[each]) for each in ("there", "fused"))
        if rule == "mlp":
            own = min(fused["mlp"] - fused["experts"], there["mlp"]) + min(fused["experts"], there["experts"])
            return own, there["mlp"] + there["experts"]
        return min(fused[rule], there[rule]), there[rule]

    return min(map(count, forwards), key=lambda pair: pair[0] - pair[1])


def _reason(results, rules):
    reasons = [reason for result in results for rule, reason, _ in result["missed"] if rule in rules]
    if reasons:
        return max(sorted(set(reasons)), key=reasons.count).removeprefix(
            "a weight stays whole on every rank: "
        )
    if any(result.get("graphs", 1) > 1 for result in results):
        return "it runs after a graph break, in Python or in pieces"
    return "no rule takes it"


class _Findings:
    def __init__(self):
        self.rows, self.shortfalls, self.skipped, self.tallies = [], [], [], defaultdict(list)

    def _note(self, name, claim, holds, reason):
        self.tallies[claim].append(holds)
        if not holds:
            self.shortfalls.append((name, claim, reason))

    def add(self, name, results):
        failures = [check for check, result in results.items() if "failed" in result]
        ran = {
            check: result for check, result in results.items() if not result.keys() & {"failed", "skipped"}
        }
        forwards = [ran[check] for check in ("sdpa", "eager") if check in ran]
        if forwards or failures:
            self._note(
                name, "No wrong result and no crash", not failures, f"**failed:** {', '.join(failures)}"
            )
        if not forwards:
            self.skipped += [(name, results["eager"]["skipped"][:120])] if not failures else []
            return
        if any("disagrees_with_itself" in result for result in forwards):
            reason = "transformers' SDPA differs from its own eager attention, whose results fxinject gives"
            self.shortfalls.append((name, "Eager's results under SDPA", reason))
        counts = {rule: _counts(forwards, rule) for rule in ("attention", "norm", "mlp")}
        short = [rule for rule, (fused, there) in counts.items() if fused < there]
        if counts["attention"][1]:
            self._note(
                name,
                "All attention fused",
                "attention" not in short,
                _reason(forwards, ["attention", "graph"]),
            )
        others = [rule for rule in short if rule != "attention"]
        self._note(
            name, "All norms and MLPs fused", not others, _reason(forwards, [*others, "experts", "graph"])
        )
        loop = share = ""
        if generates(name) and "decoding" in ran:
            loop = "yes" if ran["decoding"]["loop"] else "no"
            reason = re.sub(
                r"Dynamo stops at .*", "Dynamo cannot trace the model's code", ran["decoding"]["reason"]
            )
            self._note(name, "Decodes on the device", loop == "yes", reason)
        if ranks := ran.get("ranks"):
            share, kind = f"{ranks['share']:.0%}", "Mixture of experts" if ranks["routes"] else "Dense model"
            self._note(
                name,
                f"{kind} sharded",
                ranks["share"] <= MOST_HELD,
                _reason([ranks], ["tensor_parallel", "graph"]),
            )
            if plan := ranks["plan"]:
                reason = "a layer is split another way" if False in plan.values() else "a layer stays whole"
                self._note(name, "Split as in `tp_plan`", all(plan.values()), reason)
        self.rows.append([_title(name), *(f"{a}/{b}" if b else "" for a, b in counts.values()), loop, share])


def write_table(results, path):
    found = _Findings()
    for name in NAMES:
        found.add(name, {check: result for (each, check), result in results.items() if each == name})
    summary = [
        [claim, f"{sum(each)} of {len(each)}", f"{sum(each) / len(each):.1%}"]
        for claim, each in found.tallies.items()
    ]
    path.write_text(
        _PAGE.format(
            transformers=hf.__version__,
            most_held=MOST_HELD,
            summary=_table(["Claim", "Types", "Share"], summary),
            shortfalls=_by_reason(["Falls short of", "Reason"], found.shortfalls),
            skipped=_by_reason(
                ["Why the sweep cannot build it by itself, or run it in eager on text"], found.skipped
            ),
            rows=_table(["Type", "Attention", "Norms", "MLPs", "Loop", "Two ranks"], found.rows),
        )
    )
