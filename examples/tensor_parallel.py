"""Generates text from one model that is split over all processes.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
import os

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxinject


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    arguments = parser.parse_args()
    if not arguments.prompt:
        parser.error("the prompt is empty")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # The model stays on the CPU, where all ranks share its mapped files. Only a rank's part goes to its GPU.
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    model = fxinject.init_inference(model, mp_size=int(os.environ.get("WORLD_SIZE", 1)))

    batch = tokenizer(arguments.prompt, return_tensors="pt").to(model.device)
    with fxinject.record() as reports:
        (tokens,) = model.generate(**batch, max_new_tokens=24)
    if os.environ.get("RANK", "0") == "0":
        print(tokenizer.decode(tokens, skip_special_tokens=True), *reports, sep="\n")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
