"""Posterior draws as named arrays, whichever sampler made them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from jeffreys_t.numerics.diagnostics import compute_diagnostics
from jeffreys_t.utils.typing import FloatArray

# Saved files hold these names.
type MethodName = Literal[
    "nuts", "gibbs", "factor_gibbs", "independence", "prior_independence", "conjugate"
]


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws of each unknown parameter, in the user's units, with leading axes (chain, draw)."""

    values: dict[str, FloatArray]  # By `RegressionSpec.parameter_names`, and any "group_root".
    stats: dict[str, np.ndarray] = field(default_factory=dict)  # Only what `method` measures.
    mode_masses: tuple[float, ...] = (1.0,)  # Of each separate mode, largest first.
    method: MethodName | None = None  # None if unknown, as in some older files.

    def __getitem__(self, name: str) -> FloatArray:
        return self.values[name]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of draws in each."""
        return self["beta"].shape[0], self["beta"].shape[1]

    @property
    def size(self) -> int:
        """The number of draws in all chains."""
        return self.shape[0] * self.shape[1]

    @property
    def divergences(self) -> int:
        return int(np.sum(self.stats.get("diverging", 0)))

    @cached_property
    def diagnostics(self) -> FloatArray:
        """Bulk ESS, tail ESS and R-hat (the rows) of each scalar in `stack_scalars`."""
        return compute_diagnostics(self.stack_scalars())

    @cached_property
    def pooled(self) -> dict[str, FloatArray]:
        """Each parameter with its chains concatenated."""
        return {name: x.reshape(self.size, *x.shape[2:]) for name, x in self.values.items()}

    @property
    def monitored_values(self) -> dict[str, FloatArray]:
        """Every parameter but the group effects, of which there may be thousands."""
        omitted = "group_effects", "group_root"
        return {name: x for name, x in self.values.items() if name not in omitted}

    def stack_scalars(self) -> FloatArray:
        """Return every scalar of `monitored_values`, in order, with shape (scalar, chain, draw)."""
        arrays = [x.reshape(*self.shape, -1) for x in self.monitored_values.values()]
        return np.concatenate([np.moveaxis(x, -1, 0) for x in arrays])

    def select_chains(self, count: int) -> Self:
        """Return the first `count` chains."""
        if count == self.shape[0]:
            return self  # With its cached diagnostics.
        values, stats = ({k: x[:count] for k, x in d.items()} for d in (self.values, self.stats))
        return replace(self, values=values, stats=stats)

    def select_draws(self, draws: slice) -> Self:
        """Return the same `draws` of each chain, without the sampler's statistics."""
        return replace(self, values={k: x[:, draws] for k, x in self.values.items()}, stats={})
