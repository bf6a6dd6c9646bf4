"""Tiles and problems for the tests of decodes."""

PORTABLE = {"variant": "portable", "block_m": 16, "block_n": 32, "warps": 4, "stages": 2}
PORTABLE |= {"unmasked_loop": False, "staged": False}
SWAP_AB = {"variant": "swap_ab", "block_m": 8, "block_n": 32, "warps": 1, "stages": 2}
SEVERAL_WARPS = SWAP_AB | {"block_n": 64, "warps": 4}
WARP_SPLIT = {"variant": "warp_split", "block_m": 16, "block_n": 64, "warps": 2, "stages": 2}


def config_of(tile, splits_per_sm=3):
    return tile | {"splits_per_sm": splits_per_sm, "stream_k": True}
