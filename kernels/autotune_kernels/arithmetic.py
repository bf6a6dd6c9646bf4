"""Rounding whole numbers up."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
