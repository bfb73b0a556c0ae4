"""Quantizes a small language model, and prints its perplexity, size and speed beside the float one.

The text is the topics of Python's own help, so only the model has to be downloaded.
"""

import argparse
import copy
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_ops

WINDOW = 512
NEW_TOKENS = 32


@torch.inference_mode()
def perplexity(model: Any, tokens: Tensor, name: str) -> float:
    windows = [window for window in tokens.split(WINDOW, 1) if window.size(1) > 1]
    total = sum(
        model(w, labels=w).loss * (w.size(1) - 1) for w in tqdm(windows, desc=name, leave=False)
    )
    return math.exp(total / sum(window.size(1) - 1 for window in windows))


@torch.inference_mode()
def tokens_per_second(model: Any, prompt: Tensor) -> float:
    """Of greedy decoding, after a few steps to warm up."""
    for count in (4, NEW_TOKENS):
        start = time.perf_counter()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            pad_token_id=0,
        ).cpu()
    return NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure perplexity on")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    text = (
        args.text.read_text(encoding="utf-8-sig")
        if args.text
        else " ".join(" ".join(topics.values()).split())
    )
    tokenize = AutoTokenizer.from_pretrained(args.model)
    tokens = (
        tokenize(text, return_tensors="pt", verbose=False)
        .input_ids[:, : args.tokens]
        .to(args.device)
    )
    if tokens.size(1) < 2:
        parser.error(f"the text and --tokens must give at least 2 tokens, got {tokens.size(1)}")
    dtype = torch.float32 if args.device == "cpu" else torch.float16
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)

    models = {"float": original}
    sizes: dict[str, int] = {}
    for bits in (8, 4):
        model = models[f"{bits} bits"] = copy.deepcopy(original)
        report = torch_ops.quantize_model(model, bits)
        sizes |= {"float": report.bytes_before, f"{bits} bits": report.bytes_after}
        print(f"{bits} bits: {report}")
    print("\nweights  perplexity      MB  tokens/s")
    for name, model in models.items():
        quality, speed = perplexity(model, tokens, name), tokens_per_second(model, tokens[:, :1])
        print(f"{name:7} {quality:11.2f} {sizes[name] / 1e6:7.1f} {speed:9.1f}")


if __name__ == "__main__":
    main()
