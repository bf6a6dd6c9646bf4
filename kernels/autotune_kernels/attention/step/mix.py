"""A step's sizes: the buckets that key it, and the sequences that it is timed on."""

import functools
import math
import random
import re
from collections.abc import Callable
from statistics import NormalDist

from autotune_kernels.errors import InvalidInputError

MAX_SIZE = 2**30
MOST_SEQUENCES = 65_536
MOST_DRAFTS = 16
_SPREAD = 0.8
"""Of the logarithms of chats' lengths."""
_TIMED_KEYS, _TIMED_PAIRS = 2**17, 2**25
"""Enough for a batch of decodes and for a chunk to reach their full speed, and few enough for a small card."""
_TERM = re.compile(r"(?:([0-9]{1,9})\*)?([0-9]{1,9}):(~?)([0-9]{1,9})")

Sequences = tuple[tuple[int, int], ...]
"""The queries and keys of each."""


def _power_of_four(size: int) -> int:
    return 1 << ((size - 1).bit_length() + 1 & -2)


def batch_bucket(batch: int) -> int:
    return _power_of_four(batch)


def q_len_bucket(q_len: int) -> int:
    """Fine where it decides the rows of a decode's tile."""
    return q_len if q_len <= 4 else 8 if q_len <= 8 else _power_of_four(q_len)


def seqlen_bucket(seqlen: int) -> int:
    """Coarse, since an engine's bound says little of the real lengths."""
    return 2048 if seqlen <= 2048 else min(_power_of_four(2 * seqlen) // 2, 2**29)


def buckets_up_to(bucket: Callable[[int], int], size: int) -> list[int]:
    buckets = [bucket(1)]
    while buckets[-1] < bucket(size):
        buckets.append(bucket(buckets[-1] + 1))
    return buckets


def sizes_of(batch: int, table_width: int, page_size: int, table_stride: int, lse_stride: int) -> tuple[int, ...]:
    """All that a bound plan must be told of a call, in the order of its `Size`s."""
    capacity = table_width * page_size
    return batch, capacity if capacity < MAX_SIZE else MAX_SIZE, table_stride, lse_stride


@functools.lru_cache(maxsize=256)
def parse_mix(mix: str) -> Sequences:
    """`60*1:~1500+1988:6000` is 60 decodes with a median of 1,500 keys, and 1,988 queries on 6,000 keys."""
    sequences: list[tuple[int, int]] = []
    for term in mix.split("+"):
        match = _TERM.fullmatch(term)
        if not match or 0 in (count := int(match[1] or 1), keys := int(match[4])):
            raise InvalidInputError(
                f"a mix is terms such as 1988:6000 (queries:keys) or 60*1:~1500 joined by +, and {term!r} is none"
            )
        if len(sequences) + count > MOST_SEQUENCES:
            raise InvalidInputError(f"a mix may have at most {MOST_SEQUENCES:,} sequences")
        queries = int(match[2])
        sequences += _chats(count, queries, keys) if match[3] else [(queries, keys)] * count
    if not any(queries for queries, _ in sequences):
        raise InvalidInputError(f"the mix {mix} has no queries")
    return tuple(sequences)


@functools.lru_cache(maxsize=256)
def typical_sequences(batch: int, q_len: int, seqlen: int) -> Sequences:
    """What stands for a bucket: ragged decodes or drafts, and where `q_len` allows more, one chunk beside decodes."""
    has_chunk = q_len > MOST_DRAFTS
    median = min(seqlen // 4, max(_TIMED_KEYS // batch, 64))
    chats = _chats(min(batch, MOST_SEQUENCES) - has_chunk, 1 if has_chunk else q_len, median)
    sequences = [(queries, min(keys, seqlen)) for queries, keys in chats]
    if has_chunk:
        chunk = min(q_len, seqlen) * 3 // 4
        sequences.append((chunk, max(min(seqlen * 3 // 4, _TIMED_PAIRS // chunk), chunk)))
    return tuple(sequences)


def _chats(count: int, queries: int, median: int) -> list[tuple[int, int]]:
    """At even quantiles of a log-normal distribution, shuffled."""
    logs = NormalDist(math.log(median), _SPREAD)
    keys = [max(round(math.exp(logs.inv_cdf((index + 0.5) / count))), queries, 1) for index in range(count)]
    random.Random(0).shuffle(keys)
    return [(queries, each) for each in keys]
