"""What the back end must serve, as engines to run on the CPU and on a GPU alike."""

import random
from dataclasses import dataclass, field

import torch

from autotune.integrations.vllm.cache_dtypes import CACHE_DTYPES
from tests.integrations import engines, models


def tokens(count, seed):
    return random.Random(seed).choices(range(3, models.VOCABULARY), k=count)


# Chunks beside decodes, sequences beyond the window and across pages, and then a prompt whose start is cached.
WAVES = [[tokens(5, 0), tokens(70, 1), tokens(37, 2)], [tokens(70, 1)[:66] + tokens(9, 3)]]
# The same with chunks that MLA decompresses: the first of a prompt, a later one, and one on a cached start.
LONG_WAVES = [[tokens(5, 0), tokens(340, 1), tokens(37, 2)], [tokens(340, 1)[:200] + tokens(140, 3)]]


@dataclass
class Feature:
    model_type: str
    kv_cache_dtype: str = "auto"
    options: dict = field(default_factory=dict)
    counted: tuple[str, ...] = ()
    """vLLM's counters that show that the feature was at work."""
    waves: list = field(default_factory=lambda: WAVES)
    new_tokens: int = 14
    has_fp8_scales: bool = False
    peer_options: dict = field(default_factory=dict)
    """For the engine with vLLM's own back end, which ours is compared with."""
    tolerance: float = 0.06
    """Of `relative_error`. It leaves room for bf16, and for 4-bit codes that round the other way."""

    def save(self, folder):
        model = models.build(self.model_type)
        models.save(model, folder)
        if self.has_fp8_scales:
            models.add_fp8_scales(folder)
        return model

    def run(self, folder, options, variables=None):
        own = {"kv_cache_dtype": self.kv_cache_dtype, "max_num_batched_tokens": 48, **self.options}
        if "speculative_config" in own:
            own["speculative_config"] = {"model": str(folder), **own["speculative_config"]}
        edit = models.set_latent_scales if self.has_fp8_scales else None
        return engines.run(folder, self.waves, self.new_tokens, own | options, variables, edit)

    def expected(self, model, run):
        """From transformers in fp32, for the tokens that the run chose."""
        prompts = [prompt for wave in self.waves for prompt in wave]
        if not self.new_tokens:
            states = torch.cat([model(torch.tensor([prompt])).last_hidden_state[0] for prompt in prompts])
            return torch.nn.functional.normalize(states, dim=-1)
        scales = models.FP8_SCALES if self.has_fp8_scales else (1, 1)
        is_latent = hasattr(model.config, "kv_lora_rank")  # both parts of a latent take K's scale
        cache = CACHE_DTYPES[self.kv_cache_dtype], 2 * scales[:1] if is_latent else scales
        pairs = zip(prompts, run.answers, strict=True)
        return torch.cat([models.log_probabilities(model, prompt, answer, *cache) for prompt, answer in pairs])

    def assert_matches_transformers(self, model, run):
        for name in self.counted:
            assert run.counters[f"vllm:{name}"] > 0, name
        assert relative_error(rows_of(run), self.expected(model, run)) < self.tolerance


def rows_of(run):
    return torch.tensor([row for values in run.values for row in values])


def relative_error(actual, expected):
    """In the worst row, against how much a row's values differ from each other."""
    return ((actual - expected).square().mean(-1).sqrt() / expected.std(-1)).max().item()


_BF16 = {"dtype": "bfloat16"}
_WHOLE_PROMPTS = {"max_num_batched_tokens": 256}
_FEW_PAGES = {"block_size": 16, "num_gpu_blocks_override": 10, "max_model_len": 128}
_DRAFTS = {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 3}}
_EMBEDDING = {"runner": "pooling", "pooler_config": {"task": "token_embed"}}
_LONG_CHUNKS = {"max_model_len": 512, "max_num_batched_tokens": 176, "block_size": 32}
_CACHED = ("prefix_cache_hits",)

MLA_FEATURES = {
    "mla": Feature("deepseek_v3", "auto", _LONG_CHUNKS | _BF16, _CACHED, LONG_WAVES),
    "mla_fp8_scales": Feature("deepseek_v3", "fp8", _LONG_CHUNKS, _CACHED, LONG_WAVES, has_fp8_scales=True),
    "mla_speculation": Feature(  # vLLM takes a V3 drafter for its multi-token head
        "deepseek_v2", "q8_0", _LONG_CHUNKS | _DRAFTS, (*_CACHED, "spec_decode_num_accepted_tokens"), LONG_WAVES
    ),
}
FEATURES = MLA_FEATURES | {
    "preemption": Feature("llama", "q8_0", _FEW_PAGES, counted=("num_preemptions", "prefix_cache_hits")),
    "fp8_scales": Feature("llama", "fp8", has_fp8_scales=True),
    "pair": Feature("llama", "q8_0/q4_0"),
    "speculation": Feature("llama", "q8_0", _DRAFTS, counted=("spec_decode_num_accepted_tokens",)),
    "softcap": Feature("gemma2", "q8_0", _BF16),
    "sliding_window": Feature("gemma3_text", "auto", _BF16 | {"block_size": 16}),
    "shared_layers": Feature("gemma4_text", "q8_0", peer_options={"attention_config": {"flash_attn_version": 3}}),
    "sinks": Feature("granite_swa", "q8_0", peer_options=_BF16),  # FA3 takes sinks in bf16 only
    "chunked_local": Feature("llama4_text", "q8_0", {"block_size": 16}),
    "hybrid": Feature("lfm2", "q8_0"),
    "alibi": Feature("bloom", "none/q8_0", peer_options={"attention_backend": "TRITON_ATTN"}),  # FA3 has no ALiBi
    "encoder": Feature("bert", "auto", _EMBEDDING | _WHOLE_PROMPTS, new_tokens=0),
}
GPU_FEATURES = FEATURES | {  # vLLM's CUDA wheel has these models' other layers for a GPU only
    "gpt_oss": Feature("gpt_oss", "q8_0", _BF16),
    "qwen3_5": Feature(
        "qwen3_5_text", "q8_0", _BF16 | {"max_num_batched_tokens": 1024, "gdn_prefill_backend": "triton"}
    ),
    # The peer keeps its default graphs: with these, FA3 replays a causal kernel on a decode's non-causal schedule.
    "mixed_graphs": Feature(
        "llama", "q8_0", {"compilation_config": {"cudagraph_mode": "FULL"}}, peer_options={"compilation_config": {}}
    ),
}
