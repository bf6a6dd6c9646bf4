"""NVIDIA's cards by the names that people call them, for when there is no driver to ask."""

import re
from typing import NamedTuple

_MODELS: dict[int, dict[str, int | None]] = {
    70: {"V100": None, "Titan V": None},
    75: dict.fromkeys(("T4", "2060", "2070", "2080", "1650", "1660")),
    80: {"A100": None, "A800": None, "A30": 24},
    86: {
        **{"3050": None, "3060": 12, "3060 Ti": 8, "3070": 8, "3070 Ti": 8, "3080": 10, "3080 Ti": 12},
        **{"3090": 24, "3090 Ti": 24, "A2": 16, "A10": 24, "A10G": 24, "A40": 48},
        **{"A2000": None, "A4000": 16, "A4500": 20, "A5000": 24, "A6000": 48},
    },
    89: {
        **{"4050": 6, "4060": 8, "4060 Ti": None, "4070": 12, "4070 Super": 12, "4070 Ti": 12, "4070 Ti Super": 16},
        **{"4080": 16, "4080 Super": 16, "4090": 24, "L4": 24, "L20": 48, "L40": 48, "L40S": 48},
        **{"4000 Ada": 20, "5000 Ada": 32, "6000 Ada": 48, "Ada": None},
    },
    90: {"H100": 80, "H100 NVL": 94, "H800": 80, "H200": 141, "H20": None, "GH200": None},
    100: {"B200": 180, "GB200": None},
    120: {
        **{"5050": 8, "5060": 8, "5060 Ti": None, "5070": 12, "5070 Ti": 16, "5080": 16, "5090": 32},
        **{"Pro 4000": 24, "Pro 5000": None, "Pro 6000": 96},
    },
}
"""By compute capability, each model's memory in GB as it is sold. None where it comes in several sizes."""

_WORD = re.compile(r"[gr]tx|[a-z]{0,2}[0-9]+(?:gb|[a-z](?![a-z]))?|[a-z]+")
_BRANDS = {"nvidia", "geforce", "tesla", "rtx", "gtx", "gpu"}
_PARTS = {"laptop", "mobile", "mig"}  # these have less memory than the model's name says


class Card(NamedTuple):
    model: str
    capability: int
    memory_gb: int | None


def card_named(name: str) -> Card | None:
    """Takes `rtx3060`, `RTX 3060` and `NVIDIA GeForce RTX 3060`. A size in the name, such as `8GB`, counts."""
    words = _words(name)
    models = (Card(model, capability, gb) for capability, own in _MODELS.items() for model, gb in own.items())
    card = max((each for each in models if _words(each.model) <= words), key=lambda c: len(c.model), default=None)
    if card is None:
        return None
    stated = [int(word[:-2]) for word in words if re.fullmatch(r"[0-9]{1,4}gb", word)]
    return card._replace(memory_gb=min(stated, default=None if words & _PARTS else card.memory_gb))


def is_called(full_name: str, name: str) -> bool:
    """Whether `name` means the card that the driver calls `full_name`. A 3060 Ti is no 3060."""
    wanted, own = (card and card.model for card in map(card_named, (name, full_name)))
    return set() < _words(name) <= _words(full_name) and wanted in (None, own)


def _words(name: str) -> set[str]:
    return set(_WORD.findall(re.sub(r"\s+gb", "gb", name.lower()))) - _BRANDS
