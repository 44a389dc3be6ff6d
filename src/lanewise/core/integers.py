"""Whole-number arithmetic that planners share."""


def ceil_divide(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def floor_power_of_two(value: int) -> int:
    return 1 << value.bit_length() - 1
