"""Binary search in every column of a matrix at once."""

import numpy as np


class SortedColumns:
    """The columns of `values`, each of which rises."""

    def __init__(self, values: np.ndarray) -> None:
        self._length, columns = values.shape
        self._is_shared = columns == 1
        self._keys = values[:, 0] if self._is_shared else _keys(np.arange(columns), values).T.ravel()

    def count_below(self, limits: np.ndarray) -> np.ndarray:
        """For limits `[..., columns]`, how many entries of each column are smaller."""
        if self._is_shared:
            return self._keys.searchsorted(limits)
        columns = np.arange(limits.shape[-1])
        return self._keys.searchsorted(_keys(columns, limits)) - columns * self._length

    def count_up_to(self, limits: np.ndarray) -> np.ndarray:
        """Likewise, how many are smaller or equal."""
        return self.count_below(np.nextafter(limits, np.inf))


def _keys(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """NumPy orders complex numbers by real part first, which sorts by column and then by value."""
    keys = np.empty(values.shape, complex)
    keys.real = columns
    keys.imag = values
    return keys
