"""What each KV format costs a real model in accuracy, beside its memory. Runs on a GPU, or slowly on the CPU.

    python benchmarks/integrations/kv_perplexity.py [--model ID] [--text FILE] [--no-rotate]

The text is by default the Python language reference that ships with Python as `pydoc_data`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from autotune.transformers import QuantizedCache

FORMATS = ("none", "q8_0", "fp8_e4m3", "fp8_e5m2", "q8_0/q4_0", "q5_1", "q5_0", "q4_1", "iq4_nl", "q4_0")
CACHE_ARGUMENT = "cache" if "cache" in transformers.LlamaModel.forward.__annotations__ else "past_key_values"


class CenteredCache(QuantizedCache):
    """Takes the mean of a passage's first keys off all of them. A query's scores all shift alike."""

    first_keys = 0

    def update(self, keys: torch.Tensor, *others: Any, **named: Any) -> Any:
        mean = keys[:, :, : self.first_keys].mean(2, keepdim=True) if self.first_keys else 0
        return super().update(keys - mean, *others, **named)


def log_probabilities(model: Any, ids: torch.Tensor, kv_quant: str, options: Any) -> tuple[torch.Tensor, int]:
    """For each token but the last, and the cache's bytes. Every key is quantized before any query reads it."""
    cache = CenteredCache(model.config, kv_quant, rotate=not options.no_rotate)
    cache.first_keys = options.center_keys
    logits = model(ids[None], **{CACHE_ARGUMENT: cache}).logits[0, :-1]
    return logits.float().log_softmax(-1), cache.nbytes


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--passages", type=int, default=4, help="spread evenly over the text")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--no-rotate", action="store_true", help="quantize keys and values as they are")
    parser.add_argument("--center-keys", type=int, default=0, metavar="N", help="take off the mean of the first N")
    options = parser.parse_args()
    formats = list(dict.fromkeys(["none", *options.formats]))

    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    step = len(tokens) // options.passages
    if step < options.context:
        parser.error(f"the text has {len(tokens)} tokens, too few for {options.passages} of {options.context}")
    # Most CPUs multiply 16-bit matrices several times slower than 32-bit ones.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, attn_implementation="autotune")
    model.to(device)

    sums = {name: torch.zeros(3, dtype=torch.float64) for name in formats}
    memory = {}
    for passage in range(options.passages):
        ids = tokens[passage * step :][: options.context].to(device)
        exact, _ = unquantized = log_probabilities(model, ids, "none", options)
        for name in formats:
            logs, memory[name] = unquantized if name == "none" else log_probabilities(model, ids, name, options)
            loss = -logs.gather(1, ids[1:, None]).mean()
            divergence = (exact.exp() * (exact - logs)).sum(-1).mean()
            agreement = (logs.argmax(-1) == exact.argmax(-1)).float().mean()
            sums[name] += torch.stack([loss, divergence, agreement]).cpu()

    sixteen_bit = memory["none"] * 2 / dtype.itemsize
    print("| `kv_quant` | memory | perplexity | KL divergence | same top token |\n|---|---|---|---|---|")
    for name in formats:
        loss, divergence, agreement = sums[name] / options.passages
        print(f"| {name} | {memory[name] / sixteen_bit:.1%} | {loss.exp():.2f} | {divergence:.4f} | {agreement:.1%} |")


if __name__ == "__main__":
    main()
