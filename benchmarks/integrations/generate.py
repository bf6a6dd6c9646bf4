"""Tokens a second in transformers' `generate`, at batch 1: quantized caches against SDPA with a 16-bit one.

    python benchmarks/integrations/generate.py llama3-8b
    python benchmarks/integrations/generate.py gemma3-12b --four-bit --memory-gib 11 --contenders q8_0,static

The models have their real shape and random weights, so nothing is downloaded. Each figure is the median of rounds in
which the contenders take turns, after one round that warms up. A contender is `sdpa`, `autotune` with transformers'
cache, or a KV format. With `,static` its cache has a `max_cache_len`, and `generate` compiles or replays its step. With
`,cudnn` SDPA may use cuDNN, which builds a plan for each length.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, Gemma3Config, LlamaConfig, StaticCache

import autotune
from autotune.transformers import QuantizedCache
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED

CONTENDERS = ("sdpa", "sdpa,cudnn", "sdpa,static", "autotune", "q8_0", "q8_0,static", "q4_0,static")
CACHE_ARGUMENT = "cache" if "cache" in transformers.LlamaModel.forward.__annotations__ else "past_key_values"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
SHAPES = {
    "llama3-8b": (128256, 4096, 14336, 32, 32, 128),
    "gemma3-12b": (262208, 3840, 15360, 48, 16, 256),
    "tiny": (64, 64, 64, 2, 8, 32),
}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Run(NamedTuple):
    prompt_rate: float
    generation_rate: float


class Stopwatch:
    """A streamer. `generate` hands it the prompt and then each token, on the host, so the device has finished it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def config_of(name: str) -> Any:
    fields = dict(zip(SIZES, SHAPES[name], strict=True)) | {"num_key_value_heads": 8, "max_position_embeddings": 2**17}
    if name != "gemma3-12b":
        return LlamaConfig(**fields)
    vision = SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    return Gemma3Config(text_config=fields | {"sliding_window": 1024}, vision_config=vision)


def random_model(config: Any, device: str, four_bit: bool = False) -> Any:
    torch.manual_seed(0)
    if four_bit:
        model = _four_bit_model(config, device)
    else:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval()


def _four_bit_model(config: Any, device: str) -> Any:
    """As `from_pretrained` would leave it, one weight at a time."""
    from accelerate import init_empty_weights
    from bitsandbytes.nn import Params4bit
    from transformers.quantizers import AutoHfQuantizer

    four_bit = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    model.hf_quantizer = AutoHfQuantizer.from_config(four_bit, pre_quantized=False)
    model.hf_quantizer.preprocess_model(model, device_map={"": device})
    for module in model.modules():
        for name, empty in module._parameters.items():
            if empty is None or (module is model.lm_head and config.tie_word_embeddings):
                continue
            values = torch.empty(empty.shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)
            if isinstance(empty, Params4bit):
                module._parameters[name] = Params4bit(values, requires_grad=False, **vars(empty)).to(device)
            else:
                module._parameters[name] = torch.nn.Parameter(values)
    model.tie_weights()
    return model.to(device)


def bandwidth(device: str) -> float:
    """Bytes a second, read and written, in the fastest of some copies of a buffer far larger than L2."""
    if device != "cuda":
        return float("nan")
    source, target = torch.zeros(2, 2**30, dtype=torch.uint8, device=device)
    times = []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        target.copy_(source)  # so that the timed copy does not wait for the host
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return 2 * source.nbytes / min(times)


def bytes_for_a_token(model: Any, contender: str, tokens: int) -> int:
    """The decoder's weights and the keys and values that a token sees, each read once."""
    weights = [*model.get_decoder().layers.parameters(), model.lm_head.weight]
    text = model.config.get_text_config()
    held = sum(min(getattr(layer, "sliding_window", tokens), tokens) for layer in DynamicCache(config=text).layers)
    formats = (KV_FORMATS.get(name, KV_FORMATS[UNQUANTIZED]) for name in (contender.split(",")[0].split("/") * 2)[:2])
    row_bytes = sum(each.row_bytes(text.head_dim) for each in formats)
    return sum(weight.nbytes for weight in weights) + held * text.num_key_value_heads * row_bytes


def cache_for(model: Any, contender: str, max_cache_len: int) -> Any:
    name, *options = contender.split(",")
    if name not in ("sdpa", "autotune"):
        return QuantizedCache(model.config, name, max_cache_len if "static" in options else None)
    return StaticCache(model.config, max_cache_len) if "static" in options else DynamicCache(config=model.config)


def run(model: Any, contender: str, cache: Any, tokens: int, chunk: int | None, new_tokens: int, **others: Any) -> Run:
    model.set_attn_implementation("sdpa" if contender.startswith("sdpa") else "autotune")
    ids = torch.randint(3, model.config.get_text_config().vocab_size // 2, (1, tokens), device=model.device)
    stopwatch = Stopwatch()
    with contextlib.nullcontext() if "cudnn" in contender else sdpa_kernel(WITHOUT_CUDNN):
        options = {"max_new_tokens": new_tokens, "prefill_chunk_size": chunk, CACHE_ARGUMENT: cache, **others}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=stopwatch, **options)
    start, first, last = stopwatch.times[0], stopwatch.times[1], stopwatch.times[-1]
    return Run(tokens / (first - start), (new_tokens - 1) / (last - first) if new_tokens > 1 else float("nan"))


def compare(
    model: Any, contenders: Sequence[str], tokens: int, chunk: int | None, options: Any, rate: float, **others: Any
) -> None:
    """Prints a row for each contender. `rate` is the memory's bandwidth."""
    runs: dict[str, list[Run]] = {contender: [] for contender in contenders}
    length = options.max_cache_len or tokens + options.new_tokens
    static = {contender: cache_for(model, contender, length) for contender in contenders if "static" in contender}
    for turn in range(options.rounds + 1):
        for place in range(len(contenders)):
            contender = contenders[(turn + place) % len(contenders)]
            cache = static.get(contender) or cache_for(model, contender, length)
            cache.reset()
            runs[contender].append(run(model, contender, cache, tokens, chunk, options.new_tokens, **others))
    for contender, results in runs.items():
        median = Run(*map(statistics.median, zip(*results[1:], strict=True)))
        share = median.generation_rate * bytes_for_a_token(model, contender, tokens) / rate
        cells = f"{median.prompt_rate:,.0f} | {median.generation_rate:.1f} | {share:.0%}"
        print(f"| {tokens} | {chunk or 'whole'} | {contender} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SHAPES, help="tiny tries the script without a GPU")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--prompts", nargs="+", type=int, default=[2048, 32768])
    parser.add_argument("--chunks", nargs="+", type=int, default=[0, 512], help="0 reads the prompt whole")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--max-cache-len", type=int, help="by default, the prompt and the new tokens")
    parser.add_argument("--four-bit", action="store_true", help="nf4 weights, from bitsandbytes")
    parser.add_argument("--memory-gib", type=float, help="the most that torch may reserve")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and (options.model != "tiny" or options.memory_gib):
        parser.error("this needs an NVIDIA GPU")
    if options.memory_gib:
        torch.cuda.set_per_process_memory_fraction(options.memory_gib * 2**30 / torch.cuda.mem_get_info()[1])

    name, rate = torch.cuda.get_device_name() if device == "cuda" else "CPU", bandwidth(device)
    print(f"{name} at {rate / 1e12:.2f} TB/s, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(
        "| prompt | chunks | contender | prompt tokens/s | generated tokens/s | of the bandwidth |\n" + "|---" * 6 + "|"
    )
    model = random_model(config_of(options.model), device, options.four_bit)
    for tokens in options.prompts:
        for chunk in options.chunks:
            compare(model, options.contenders, tokens, chunk or None, options, rate)
    print(f"\ncalls by source: {autotune.stats()}")
    if device == "cuda":
        print(f"peak memory reserved: {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
