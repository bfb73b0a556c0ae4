"""Quantizes the linear layers of a sentence encoder, and searches its embeddings as bits.

The texts are the first paragraphs of docstrings in Python's own library, NumPy, SciPy and torch,
so only the model has to be downloaded.
"""

import argparse
import ast
import copy
import sysconfig
import warnings
from pathlib import Path

import numpy
import scipy
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import torch_ops

QUERIES = 300
FOLDERS = [Path(module.__path__[0]) for module in (numpy, scipy, torch)]


def docstrings(count: int) -> list[str]:
    texts: dict[str, None] = {}
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in files + [path for folder in FOLDERS for path in sorted(folder.glob("*/*.py"))]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                if 6 <= len(words) <= 30:
                    texts[" ".join(words)] = None
        if len(texts) >= count:
            break
    return sorted(list(texts)[:count], key=len)  # so that batches need little padding


def quantized(model: torch.nn.Module, bits: int) -> torch.nn.Module:
    model = copy.deepcopy(model)
    torch_ops.quantize_model(model, bits)
    return model


@torch.inference_mode()
def embed(model: torch.nn.Module, batches: list[dict[str, Tensor]], name: str) -> Tensor:
    sums = [
        (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        for batch in tqdm(batches, desc=name, unit="batch")
    ]
    return torch.nn.functional.normalize(torch.cat(sums))


def search_bits(queries: Tensor, database: Tensor, candidates: int) -> Tensor:
    """The ten best of the nearest codes, rescored with the embeddings themselves."""
    _, near = torch_ops.hamming_topk(
        torch_ops.pack_bits(queries), torch_ops.pack_bits(database), candidates
    )
    return near.gather(1, (database[near] * queries[:, None]).sum(2).topk(10).indices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--texts", type=int, default=4000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.texts < 2 * QUERIES:
        parser.error(f"--texts must be at least {2 * QUERIES}, got {args.texts}")

    texts, tokenizer = docstrings(args.texts), AutoTokenizer.from_pretrained(args.model)
    batches = [
        dict(tokenizer(texts[i : i + 64], padding=True, return_tensors="pt").to(args.device))
        for i in range(0, len(texts), 64)
    ]
    model = AutoModel.from_pretrained(args.model).to(args.device)
    models = {"float32": model, "8 bits": quantized(model, 8), "4 bits": quantized(model, 4)}
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))
    embeddings = {name: embed(one, batches, name)[order] for name, one in models.items()}

    floats = embeddings["float32"]
    truth = (floats[:QUERIES] @ floats[QUERIES:].T).topk(10).indices
    print(f"\n{QUERIES} queries in {len(texts) - QUERIES} texts; recall@10 of exact float32 search")
    print("weights   mean cosine   least cosine   bits alone   100 rescored")
    for name, own in embeddings.items():
        cosines = (own * floats).sum(1)
        found = (search_bits(own[:QUERIES], own[QUERIES:], count) for count in (10, 100))
        alone, rescored = ((f[:, :, None] == truth[:, None]).any(2).float().mean() for f in found)
        print(
            f"{name:7} {cosines.mean():13.4f} {cosines.min():14.4f} {alone:12.3f} {rescored:14.3f}"
        )


if __name__ == "__main__":
    main()
