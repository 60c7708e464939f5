"""The mean and spread of returns that arrive in blocks."""

from torch import Tensor


def merged_moments(
    count: int, mean: float, squares: float, new: Tensor
) -> tuple[int, float, float]:
    """The count, the mean and the summed squared distances from it, with `new` [n] added.

    Merging centred sums keeps the variance exact when the mean dwarfs the spread.
    """
    shift, total = float(new.mean()) - mean, count + len(new)
    squares += float((new - new.mean()).square().sum())
    squares += shift**2 * count * len(new) / total
    return total, mean + shift * len(new) / total, squares
