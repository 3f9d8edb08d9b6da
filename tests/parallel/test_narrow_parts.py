import pytest
import torch

import fxinject
from fxinject.hollow import held_by
from fxinject.narrow_weights import Narrow
from fxinject.parallel.shards import part_of
from tests.models import build, padded_batch
from tests.narrow import form_of, oracle_of_parts, weights_read
from tests.parallel.checks import assert_generates_as_one_process
from tests.parallel.ranks import setting_for


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize(("name", "kind"), [("phi3", "int8"), ("mixtral", "int4")])
def test_each_rank_narrows_its_part(name, kind, ranks):
    settings = {"num_hidden_layers": 1, "tie_word_embeddings": True, "intermediate_size": 96}
    model, original = (
        build(name, dtype=torch.float16, **settings),
        build(name, dtype=torch.float16, **settings),
    )
    options = {"tensor_parallel": setting_for(ranks), "weights": kind}
    fast = torch.compile(model, backend="fxinject", options=options).float()
    with weights_read() as read:
        fast.generate(**padded_batch(), max_new_tokens=3)
    expected = oracle_of_parts(original.float(), model)

    assert_generates_as_one_process(fast, expected, **padded_batch())
    assert read["narrow"] >= 12 and read["whole"] <= 2 and not read["unstable"]
    weight = model.model.layers[0].self_attn.o_proj.weight
    assert form_of(part_of(weight)) and part_of(weight).shape == (64, 32)
    assert held_by(part_of(fast.bfloat16().lm_head.weight), Narrow)
    with pytest.raises(RuntimeError, match="fxinject: this weight"):
        fast.state_dict()


@pytest.mark.parametrize("ranks", [4])
def test_init_inference(ranks):
    model, original = (build("opt", num_hidden_layers=1) for _ in range(2))
    engine = fxinject.init_inference(model, mp_size=2, dtype=torch.int8)
    result, expected = engine(**padded_batch()), oracle_of_parts(original, model)(**padded_batch())
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert form_of(part_of(model.model.decoder.layers[0].fc1.weight))
