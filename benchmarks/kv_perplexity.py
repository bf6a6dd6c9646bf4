"""What each KV format costs a real model in accuracy, beside its memory. Runs on a GPU, or slowly on the CPU.

    python benchmarks/kv_perplexity.py [--model ID] [--text FILE] [--rotate]

The text is by default the Python language reference that ships with Python as `pydoc_data`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from autotune import quantize_kv
from autotune.api.append import is_rotated
from autotune.transformers import QuantizedCache
from autotune_kernels.quant.rotation import hadamard

FORMATS = ("none", "q8_0", "fp8_e4m3", "fp8_e5m2", "q8_0/q4_0", "q5_1", "q5_0", "q4_1", "iq4_nl", "q4_0")
CACHE_ARGUMENT = "cache" if "cache" in transformers.LlamaModel.forward.__annotations__ else "past_key_values"


class RotatedCache(transformers.DynamicCache):
    """Holds what a rotated cache stands for: keys and values that were rotated, quantized and turned back."""

    def __init__(self, config: Any, kv_quant: str) -> None:
        super().__init__(config=config)
        self.k_format, self.v_format = (kv_quant.split("/") * 2)[:2]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *others: Any, **named: Any) -> Any:
        keys, values = (
            hadamard(quantize_kv(hadamard(x), name).dequantize()).to(x.dtype)
            for x, name in ((keys, self.k_format), (values, self.v_format))
        )
        return super().update(keys, values, *others, **named)


def log_probabilities(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    """For each token but the last. Every key is quantized before any query reads it."""
    return model(ids[None], **{CACHE_ARGUMENT: cache}).logits[0, :-1].float().log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--passages", type=int, default=4, help="spread evenly over the text")
    parser.add_argument("--rotate", action="store_true", help="add the block formats as the vLLM back end keeps them")
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    step = len(tokens) // options.passages
    if step < options.context:
        parser.error(f"the text has {len(tokens)} tokens, too few for {options.passages} of {options.context}")
    # Most CPUs multiply 16-bit matrices several times slower than 32-bit ones.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, attn_implementation="autotune")
    model.to(device)

    rows = [(name, QuantizedCache) for name in FORMATS]
    if options.rotate:
        rows += [(name, RotatedCache) for name in FORMATS if all(map(is_rotated, name.split("/")))]
    sums = {row: torch.zeros(3, dtype=torch.float64) for row in rows}
    memory = {}
    for passage in range(options.passages):
        ids = tokens[passage * step :][: options.context].to(device)
        for name, kind in rows:
            cache = kind(model.config, name)
            logs = log_probabilities(model, ids, cache)
            if name == "none":  # the first
                exact = logs
            if kind is QuantizedCache:
                memory[name] = cache.nbytes
            loss = -logs.gather(1, ids[1:, None]).mean()
            divergence = (exact.exp() * (exact - logs)).sum(-1).mean()
            agreement = (logs.argmax(-1) == exact.argmax(-1)).float().mean()
            sums[name, kind] += torch.stack([loss, divergence, agreement]).cpu()

    sixteen_bit = memory["none"] * 2 / dtype.itemsize
    print("| `kv_quant` | memory | perplexity | KL divergence | same top token |\n|---|---|---|---|---|")
    for name, kind in rows:
        loss, divergence, agreement = sums[name, kind] / options.passages
        label = f"{name}, rotated" if kind is RotatedCache else name
        print(f"| {label} | {memory[name] / sixteen_bit:.1%} | {loss.exp():.2f} | {divergence:.4f} | {agreement:.1%} |")


if __name__ == "__main__":
    main()
