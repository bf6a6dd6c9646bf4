import pytest
import torch

import autotune
from tests.kernels.oracle import attend, int32

LENGTHS = [37, 0, 1, 20]
QK_SCALE, V_SCALE = 1 / 20_000, 0.05


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("head_dim", "interleaved", "out_scale", "causal"),
    [(16, False, None, False), (64, False, 0.01, True), (64, True, 0.025, False), (64, True, None, False)],
)
def test_against_attention_on_the_same_numbers_in_fp32(device, head_dim, interleaved, out_scale, causal):
    qkv = torch.randint(-127, 128, (sum(LENGTHS), 2, 3, head_dim), dtype=torch.int8, device=device)
    expected = V_SCALE * torch.cat(
        [attend(*part.unbind(2), torch.float32, softmax_scale=QK_SCALE, causal=causal) for part in qkv.split(LENGTHS)]
    )
    if interleaved:
        qkv = qkv.unflatten(-1, (-1, 32)).permute(2, 1, 3, 0, 4).contiguous()
        expected = expected.unflatten(-1, (-1, 32)).permute(1, 2, 0, 3)
    cu_seqlens = int32([0, 37, 37, 38, 58], device)
    for _ in range(2):
        out = autotune.int8_attention(qkv, cu_seqlens, 37, QK_SCALE, V_SCALE, out_scale, interleaved, causal=causal)
        assert out.is_contiguous()
        assert out.dtype == (torch.int8 if out_scale else torch.float16)
        # A probability is off by up to 1/254 of the largest, and 37 such errors on values up to 127 rarely add up to 3.
        tolerance = 3 * V_SCALE
        if out_scale:
            wanted, tolerance = (expected / out_scale).clamp(-127, 127), tolerance / out_scale + 0.5
        torch.testing.assert_close(out.float(), wanted if out_scale else expected, atol=tolerance, rtol=0)


def test_equal_scores_give_the_exact_mean(device):
    qkv = torch.zeros(4, 1, 3, 16, dtype=torch.int8, device=device)
    qkv[:, 0, 2] = torch.tensor([[10], [20], [30], [100]], device=device)
    out = autotune.int8_attention(qkv, int32([0, 3, 4], device), 3, qk_scale=1.0, v_scale=0.5)
    assert out[:, 0, 0].tolist() == [10, 10, 10, 50]
