"""The compiled loops of the search for exact fits. Tables are [X y] transposed."""

import numpy as np

from jeffreys_t.utils.jit import compile_kernel, compile_simd
from jeffreys_t.utils.typing import FloatArray, IndexArray

_MAX_PIVOT_ERROR = 1e-3  # A row with a larger error bound is conservatively counted as exact.
MIN_PIVOT, _MIN_DERIVATIVE = 1e-5, 1e-6
_MAX_SWEEPS = 6
_BIN_WIDTH, _BIN_OFFSET = 30, 0.371  # The width is in units of the tolerance.
_MAX_KEY = 1e18  # Fits in int64.
_HASH_MULTIPLIER = 2654435761  # Knuth's multiplicative hash.


@compile_simd
def count_exact_fits(
    values: FloatArray,
    error_bounds: FloatArray,
    counts: IndexArray,
    bases: IndexArray,
    cursor: IndexArray,
    exact_counts: IndexArray,
) -> None:
    """Count the exactly fitted rows of every hyperplane, by depth-first Gaussian elimination.

    Error bounds are propagated, so a count can be too high but not too low.

    Parameters
    ----------
    values, error_bounds
        Shape (p + 1, p + 1, n). Index 0 holds the table with y first; the rest is workspace.
    counts, bases
        Entry i is overwritten by the best hyperplane whose basis starts with row i, if its count
        exceeds `counts[i]`.
    cursor, exact_counts
        Workspace for each depth: p + 1 zeros.
    """
    p, n = values.shape[1] - 1, values.shape[2]
    depth = 0
    while depth >= 0:
        row, last = cursor[depth], p - depth
        first = cursor[0] - 1 if depth else 0
        if last == 0:
            count = 0
            for i in range(np.uintp(row), np.uintp(n)):
                count += abs(values[depth, 0, i]) <= error_bounds[depth, 0, i]
            exact_counts[depth] += count
            row = n
        if row == n or exact_counts[depth] + n - row <= p:
            if exact_counts[depth] > counts[first]:
                counts[first] = exact_counts[depth]
                for level in range(p):
                    bases[first, level] = cursor[level] - 1 if level < depth else -1
            depth -= 1
            continue
        cursor[depth] += 1
        pivot, pivot_size, max_error = 0, 0.0, 0.0
        for j in range(1, last + 1):
            entry = abs(values[depth, j, row])
            max_error = max(max_error, error_bounds[depth, j, row])
            if entry > error_bounds[depth, j, row] and entry > pivot_size:
                pivot, pivot_size = j, entry
        if pivot == 0:  # The current basis determines this row's fitted value.
            is_exact = abs(values[depth, 0, row]) <= error_bounds[depth, 0, row]
            exact_counts[depth] += is_exact or max_error > _MAX_PIVOT_ERROR
            continue
        for j in range(last):
            source = last if j == pivot else j
            factor = values[depth, source, row] / values[depth, pivot, row]
            factor_error = (
                error_bounds[depth, source, row] + abs(factor) * error_bounds[depth, pivot, row]
            ) / pivot_size
            for i in range(np.uintp(row + 1), np.uintp(n)):
                pivot_value = values[depth, pivot, i]
                values[depth + 1, j, i] = values[depth, source, i] - factor * pivot_value
                error_bounds[depth + 1, j, i] = (
                    error_bounds[depth, source, i]
                    + abs(factor) * error_bounds[depth, pivot, i]
                    + factor_error * abs(pivot_value)
                )
        cursor[depth + 1], exact_counts[depth + 1] = row + 1, exact_counts[depth] + 1
        depth += 1


@compile_simd
def maximize_exact_fits(
    table: FloatArray,
    starts: IndexArray,
    tolerance: float,
    counts: IndexArray,
    bases: IndexArray,
    tableau: FloatArray,
    hash_table: IndexArray,
    state: IndexArray,
    max_swap_count: int,
) -> None:
    """Maximize the exact-fit count from each of `starts` by exchanging one basis row at a time.

    Parameters
    ----------
    table
        Shape (p + 1, n), with y last.
    starts
        Each row lists the preferred rows of `table` for an initial basis.
    counts, bases
        The results for each start. They must be filled with 0 and -1.
    tableau, hash_table, state
        Workspace with the shapes of `table`, (6n,) and (4,); `state` must start as zeros. The call
        returns after `max_swap_count` exchanges. Repeat it until `state[0]` is `len(starts)`.
    """
    p, n = table.shape[0] - 1, table.shape[1]
    start, step, basis_size, stall_count = state[0], state[1], state[2], state[3]
    scan_count = starts.shape[1] + n  # The steps that build the initial basis.
    while start < starts.shape[0] and max_swap_count > 0:
        if step == 0:
            basis_size = stall_count = 0
            for j in range(p + 1):
                for i in range(n):
                    tableau[j, i] = table[j, i]
        if step < scan_count:
            row = starts[start, step] if step < starts.shape[1] else step - starts.shape[1]
            pivot, pivot_size = -1, max(MIN_PIVOT, 100 * tolerance)
            for j in range(p):
                if bases[start, j] < 0 and abs(tableau[j, row]) > pivot_size:
                    pivot, pivot_size = j, abs(tableau[j, row])
            basis_size += pivot >= 0
            step = scan_count if basis_size == p else step + 1
        else:
            pivot = (step - scan_count) % p
            row = _find_entering_row(tableau, pivot, tolerance, hash_table)
            step, stall_count = step + 1, 1 if row >= 0 else stall_count + 1
        if pivot >= 0 and row >= 0:  # Make `row` the basis row of the variable `pivot`.
            bases[start, pivot], scale = row, 1 / tableau[pivot, row]
            max_swap_count -= 1
            for i in range(n):
                tableau[pivot, i] *= scale
            for j in range(p + 1):
                factor = tableau[j, row]
                if j != pivot and factor != 0:
                    for i in range(n):
                        tableau[j, i] -= factor * tableau[pivot, i]
        if stall_count == p or step == scan_count + _MAX_SWEEPS * p:
            for i in range(n):
                counts[start] += abs(tableau[p, i]) <= tolerance
            start, step = start + 1, 0
    state[0], state[1], state[2], state[3] = start, step, basis_size, stall_count


@compile_kernel
def _find_entering_row(
    tableau: FloatArray, pivot: int, tolerance: float, hash_table: IndexArray
) -> int:
    """Return the row to exchange for the basis row of `pivot`, or -1 if none raises the count.

    Releasing a basis row moves β along a line. The step at which each row becomes exact is binned
    in `hash_table`.
    """
    n = tableau.shape[1]
    keys, bin_counts, slots = hash_table[:n], hash_table[n : 2 * n], hash_table[2 * n :]
    for slot in range(len(slots)):
        slots[slot] = -1
    current_count, best_row, max_count = 0, -1, 0
    for i in range(n):
        derivative, residual = tableau[pivot, i], tableau[-1, i]
        if abs(derivative) <= max(_MIN_DERIVATIVE, 10 * tolerance):
            continue
        if abs(residual) <= tolerance:
            current_count += 1
            continue
        # The offset keeps round distances away from the bin edges.
        position = residual / (_BIN_WIDTH * tolerance * derivative)
        keys[i] = np.intp(max(-_MAX_KEY, min(_MAX_KEY, position)) + _BIN_OFFSET)
        slot = ((keys[i] * _HASH_MULTIPLIER & 0xFFFFFFFF) * len(slots)) >> 32
        while slots[slot] >= 0 and keys[slots[slot]] != keys[i]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if slots[slot] < 0:
            slots[slot], bin_counts[i] = i, 0
        first_row = slots[slot]
        bin_counts[first_row] += 1
        if bin_counts[first_row] > max_count:
            best_row, max_count = first_row, bin_counts[first_row]
    return best_row if max_count > current_count else -1
