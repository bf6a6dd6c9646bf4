import pytest
import torch
import transformers
from transformers import masking_utils as masking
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


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    ("function", "past", "spare"),
    [
        (masking.causal_mask_function, 0, 0),
        (masking.causal_mask_function, 0, 5),
        (masking.causal_mask_function, torch.tensor(0), 5),
        (masking.causal_mask_function, torch.tensor(3), 5),
        (masking.sliding_window_causal_mask_function(3), 3, 2),
        (masking.bidirectional_mask_function, 0, 0),
        (masking.sliding_window_bidirectional_mask_function(2), 0, 0),
    ],
)
def test_a_description_says_what_the_mask_would(function, past, spare, padding):
    """Six queries after `past` tokens, in a static cache with slots to `spare`."""
    is_token = torch.ones(2, int(past) + 6, dtype=torch.bool)
    is_token[1, {"none": slice(0), "left": slice(2), "right": slice(-2, None)}[padding]] = False
    arguments = (2, 6, int(past) + 6 + spare, past, 0, function, is_token)
    ours = make_mask(*arguments)
    assert isinstance(ours, WindowMask) == (padding != "right" or past == 0)
    assert torch.equal(ours.build() if isinstance(ours, WindowMask) else ours, eager_mask(*arguments))
