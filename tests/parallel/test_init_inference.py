import json
import socket
import subprocess
import sys

import pytest
import torch
import transformers as hf

import fxinject
from tests.models import assert_generates_as_eager, build, padded_batch, tokenizer
from tests.parallel.checks import held_share
from tests.support import DEVICE


def test_one_process_needs_no_group(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"dtype": "FP32", "tp": {"tp_size": 1}}))
    model = build("gpt2", dtype=torch.float16).cpu()
    needless = {"replace_with_kernel_inject": True, "replace_method": "auto", "max_out_tokens": 4}
    engine = fxinject.init_inference(
        model, path, mp_size=1, checkpoint=None, enable_cuda_graph=True, **needless
    )

    assert engine.module is model and (model.device.type, model.dtype) == (DEVICE, torch.float32)
    assert_generates_as_eager(engine.module, build("gpt2", dtype=torch.float16).float(), **padded_batch())


@pytest.mark.parametrize("ranks", [4])
def test_two_copies_on_two_ranks_each(ranks):
    fast, model = (build("opt", num_hidden_layers=1) for _ in range(2))
    pipe = hf.pipeline("text-generation", fast, tokenizer=tokenizer())
    pipe.model = fxinject.init_inference(pipe.model, config={"tensor_parallel": {"tp_size": 2}})
    prompt = f"w5 w{6 + torch.distributed.get_rank() // 2}"

    settings = {"do_sample": False, "max_new_tokens": 5}
    assert pipe(prompt, **settings) == hf.pipeline("text-generation", model, tokenizer=tokenizer())(
        prompt, **settings
    )
    assert 0.5 < held_share(fast.model.decoder.layers) < 0.55


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"checkpoint": "ds.json"}, "from_pretrained"),
        ({"injection_policy": {torch.nn.Linear: ("a", "b")}}, "remove it"),
        ({"dtype": torch.int16}, "pass float16"),
        ({"quant": {"enabled": True}}, "pass dtype=torch.int8"),
        ({"config": {"ep_size": 2}}, "splits every expert"),
        ({"mp_sise": 2}, "has no 'mp_sise'"),
        ({"mp_size": 2}, "torchrun --nproc-per-node 2"),
        ({"mp_size": 2, "tensor_parallel": {"tp_size": 4}}, "one positive number"),
        ({"config": {"dtype": "fp16"}, "dtype": "bf16"}, "given twice"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_do(arguments, message):
    with pytest.raises(ValueError, match=message):
        fxinject.init_inference(torch.nn.Linear(2, 2), **arguments)


@pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="torchrun listens on every interface and asks DNS; .ci/run gives it a network of its own",
)
def test_the_example_runs_under_torchrun(tmp_path, pytestconfig, monkeypatch):
    model = build("llama", num_hidden_layers=1).cpu()
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=2", "examples/tensor_parallel.py", "--model", tmp_path, "w5 w6"]
    output = subprocess.check_output([*torchrun, *script], cwd=pytestconfig.rootpath, text=True)

    (tokens,) = model.generate(torch.tensor([[5, 6]]), max_new_tokens=24)
    assert output.count(tokenizer().decode(tokens, skip_special_tokens=True)) == 1
    assert "3 all_reduce" in output
