"""Whole models under the option `weights`."""

import pytest
import torch

from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.narrow import form_of, oracle, weights_read


def narrow(model, kind="int8", **options):
    return compiled(model, options={"weights": kind, **options})


@pytest.mark.parametrize(("kind", "inductor"), [("int8", None), ("int4", True)])
def test_llama(kind, inductor):
    model, batch = build("llama", tie_word_embeddings=True), padded_batch(side="right")
    fast = narrow(model, kind, inductor=inductor)
    with weights_read() as read:
        generate(fast, **padded_batch())
        logits = fast(**batch).logits
    assert +read == {"narrow": 45}
    assert all(form_of(each) for each in model.parameters() if each.ndim == 2)
    expected = oracle(build("llama", tie_word_embeddings=True), model)
    torch.testing.assert_close(logits, expected(**batch).logits, atol=1e-4, rtol=1e-4)
    assert_generates_as_eager(fast, expected, **padded_batch())
