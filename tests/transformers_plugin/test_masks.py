import pytest
import torch
import transformers
from transformers.masking_utils import eager_mask, sliding_window_causal_mask_function

from autotune.transformers.masks import make_mask
from autotune.transformers.window_mask import WindowMask


def masks(padding):
    """Ours and eager attention's, for 4 queries after 6 tokens, in a window of 3."""
    arguments = {
        "batch_size": 2,
        "q_length": 4,
        "kv_length": 6,
        "q_offset": 6,
        "kv_offset": 4,
        "mask_function": sliding_window_causal_mask_function(3),
        "attention_mask": torch.tensor([[1] * 10, padding], dtype=torch.bool),
        "local_size": 3,
        "dtype": torch.float16,
        "config": transformers.MistralConfig(sliding_window=3),
    }
    return make_mask(**arguments), eager_mask(**arguments)


@pytest.mark.filterwarnings("ignore:.*attention mask itself")
@pytest.mark.parametrize(
    ("padding", "is_described"),
    [([1] * 10, True), ([0] * 7 + [1] * 3, True), ([0] * 10, True), ([1] * 8 + [0] * 2, False)],
)
def test_other_code_sees_eager_attentions_mask(padding, is_described):
    ours, expected = masks(padding)
    assert isinstance(ours, WindowMask) == is_described
    assert torch.equal(ours, expected)


def test_moving_it_or_keeping_its_last_queries_builds_nothing():
    ours, expected = masks([0] * 7 + [1] * 3)
    assert ours.to("cpu") is ours
    assert ours.to("meta").unpadded.is_meta
    assert torch.equal(ours[:, :, -2:, :6].build(), expected[:, :, -2:])
    assert ours.built is None
    with pytest.warns(RuntimeWarning, match="attention mask itself"):
        assert torch.equal(ours[:, :, :2, :], expected[:, :, :2])
