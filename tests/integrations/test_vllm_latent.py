"""MLA's parts of the back end that need no vLLM."""

import pytest
import torch

from autotune import InvalidInputError
from autotune.api.append import is_rotated
from autotune.integrations.vllm.attention import Layer, Step
from autotune.integrations.vllm.latent import LatentLayer, plan_chunks
from autotune.integrations.vllm.pages import PageLayout
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.quant.rotation import hadamard
from tests.integrations.test_vllm_layer import reference_on_the_cpu as reference_on_the_cpu
from tests.integrations.test_vllm_layer import stored

pytestmark = pytest.mark.filterwarnings("ignore:autotune runs its slow")

HEADS, SCALE, FP8_SCALE = 16, 0.1, 0.25
# A decode, drafts, two prompts that are decompressed together, a chunk that takes three passes, and padding.
QUERIES, KEYS = [1, 3, 130, 129, 140, 0], [70, 33, 130, 200, 1030, 0]


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "q8_0", "q4_0"])
def test_both_forms_attend_to_what_the_cache_holds(cache_dtype, device):
    torch.manual_seed(0)
    layout = PageLayout(cache_dtype, 576, 512, latent=True)
    layer = LatentLayer(Layer(heads=HEADS, kv_heads=1, layout=layout, dtype=torch.float16, scale=SCALE), 192, 128)
    kv_format = layout.formats[0]
    assert layout.token_bytes == KV_FORMATS[kv_format].row_bytes(576)
    with torch.device(device):
        weight, q = (torch.randn(512, HEADS, 256) / 512**0.5).half(), torch.randn(sum(QUERIES), HEADS, 192).half()
        table = torch.randperm(6 * 65).view(6, 65).int()
        pool = torch.full((6 * 65, 1, 16, layout.token_bytes), 255, dtype=torch.uint8)  # NaN in every format
        caches, expected = layout.views(pool, torch.float16, (torch.tensor(FP8_SCALE), None)), []
        for pages, own_q, keys in zip(table[:-1], q.split(QUERIES), KEYS, strict=False):
            rows, places = torch.randn(keys, 1, 576).half(), torch.arange(keys)
            layer.append(rows[..., :512], rows[..., 512:], caches, pages[places // 16] * 16 + places % 16)
            kept = stored(rows[:, 0], kv_format, FP8_SCALE)
            latents, rotary = (hadamard(kept) if is_rotated(kv_format) else kept).split([512, 64], -1)
            k, v = torch.einsum("kr,rhd->hkd", latents, weight.float()).split(128, -1)
            scores = own_q.float().transpose(0, 1) @ torch.cat([k, rotary.expand(HEADS, -1, -1)], -1).mT * SCALE
            scores.masked_fill_(places > places[-len(own_q) :, None], -torch.inf)
            expected.append((scores.softmax(-1) @ v).transpose(0, 1))
        starts, lengths = (torch.tensor(each, dtype=torch.int32) for each in ([0, 1, 4], KEYS[:2]))

    out = torch.full_like(q[..., :128], torch.nan)
    absorbed = torch.cat([torch.einsum("qhd,rhd->qhr", q[:4, :, :128], weight[..., :128]), q[:4, :, 128:]], -1)
    latents = layer.attend_absorbed(absorbed, caches, Step(4, 3, 70, starts, lengths, table[:2], None, True))
    out[:4] = torch.einsum("qhr,rhd->qhd", latents, weight[..., 128:])

    def project(latents):
        assert len(latents) <= 512
        assert latents.isfinite().all()
        return (latents.float() @ weight.flatten(1).float()).half()

    chunks = plan_chunks(QUERIES[2:], KEYS[2:], table[2:], 16, most_keys=512)
    assert [len(each.passes) for each in chunks] == [1, 3]
    layer.attend_decompressed(q[4:], caches, chunks, project, out[4:])
    torch.testing.assert_close(out.float(), torch.cat(expected), atol=0.006, rtol=0)


@pytest.mark.parametrize(
    ("cache_dtype", "cause"),
    [("q5_0", "q5_0 cannot be cut"), ("q4_1", "q4_1 cannot be cut"), ("none/q8_0", "not the pair none/q8_0")],
)
def test_what_cannot_be_a_latent_cache_is_refused(cache_dtype, cause):
    with pytest.raises(InvalidInputError, match=cause):
        PageLayout(cache_dtype, 576, 512, latent=True)
