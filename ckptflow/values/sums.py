"""What is added up of a tensor. Apart from `numbers`, so that it needs no NumPy."""

from typing import NamedTuple

PAGE = 4096


class Sums(NamedTuple):
    nan: int = 0
    inf: int = 0
    squares: float = 0.0  # of the finite values
    nonzero: bool = False
    plus_inf: bool = False
    peak: float = 0.0  # the largest magnitude among the finite values

    def plus(self, other: "Sums") -> "Sums":
        return Sums(
            self.nan + other.nan,
            self.inf + other.inf,
            self.squares + other.squares,
            self.nonzero or other.nonzero,
            self.plus_inf or other.plus_inf,
            max(self.peak, other.peak),
        )
