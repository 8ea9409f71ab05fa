"""The validated options of the sampler."""

from dataclasses import dataclass

from jeffreys_t.utils.threads import count_usable_cores
from jeffreys_t.utils.validation import check_count

MAX_STORED_VALUES = 500_000_000
_MIN_DRAWS = 8
_STATISTICS_PER_DRAW = 16


@dataclass(frozen=True)
class SamplerSettings:
    """As in `pm.sample`. None leaves the choice to the sampler."""

    draws: int = 1000
    tune: int | None = None
    chains: int = 4
    cores: int | None = None
    progressbar: bool = False
    prefers_independence: bool = False  # Try independence Metropolis from the map before NUTS.
    is_pilot: bool = False  # Use a fraction of each method's budget.

    def __post_init__(self) -> None:
        check_count("draws", self.draws, _MIN_DRAWS)
        check_count("chains", self.chains, 1)
        for name, value in (("tune", self.tune), ("cores", self.cores)):
            if value is not None:
                check_count(name, value, 1)

    @property
    def usable_cores(self) -> int:
        return int(self.cores or count_usable_cores())

    def check_size(self, p: int) -> None:
        """Raise ValueError if the draws of `p` coefficients could not be held in memory."""
        values = (
            int(self.chains) * (int(self.draws) + int(self.tune or 0)) * (p + _STATISTICS_PER_DRAW)
        )
        if values > MAX_STORED_VALUES:
            raise ValueError(
                f"chains × (draws + tune) × (columns + {_STATISTICS_PER_DRAW}) is {values:,}, "
                f"above the limit of {MAX_STORED_VALUES:,} stored values. Reduce draws or "
                "chains."
            )
