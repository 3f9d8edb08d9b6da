"""Generates text from a Hugging Face model on fxinject, and says what was fused."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxinject


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "A GPU is fast because"])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=24)
    arguments = parser.parse_args()
    if not all(arguments.prompts):
        parser.error("a prompt is empty")

    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(arguments.prompts, padding=True, return_tensors="pt").to(device)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)

    model = torch.compile(model, backend="fxinject")

    with fxinject.record() as reports:
        tokens = model.generate(**batch, max_new_tokens=arguments.tokens, pad_token_id=tokenizer.pad_token_id)
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n\n", end="\n\n")
    for number, report in enumerate(reports, start=1):
        print(f"Graph {number}: {report}")


if __name__ == "__main__":
    main()
