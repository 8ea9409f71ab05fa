"""The result of `Fit.test_terms`, which prints a probability at its resolution as a bound."""

from typing import Any

import pandas as pd

_COLUMN = "contour_probability"


class TermTable(pd.DataFrame):
    """A DataFrame of numbers. `attrs["resolution"]` is the least probability that draws resolve."""

    @property
    def _constructor(self) -> type[TermTable]:
        return TermTable

    def round(self, *args: Any, **options: Any) -> pd.DataFrame:
        """As `DataFrame.round`, but a contour probability that is a bound keeps its value."""
        rounded = super().round(*args, **options)
        if (is_bound := self._find_bounds()).any():
            rounded.loc[is_bound, _COLUMN] = self.attrs["resolution"]
        return rounded

    def to_string(self, *args: Any, **options: Any) -> Any:
        """As `DataFrame.to_string`, with a bound written like "<0.00025"."""
        return self._format_bounds().to_string(*args, **options)

    def to_html(self, *args: Any, **options: Any) -> Any:
        """As `DataFrame.to_html`, with a bound written as in `to_string`."""
        return self._format_bounds().to_html(*args, **options)

    def to_latex(self, *args: Any, **options: Any) -> Any:
        """As `DataFrame.to_latex`, with a bound written like "$<$0.00025"."""
        if self._find_bounds().any():  # A formatter runs after `escape`, so "$" is not escaped.
            options.setdefault("formatters", {_COLUMN: lambda text: text.replace("<", "$<$")})
        return self._format_bounds().to_latex(*args, **options)

    def _repr_html_(self) -> str | None:
        return self._format_bounds()._repr_html_()

    def _find_bounds(self) -> pd.Series:
        return self.get(_COLUMN, pd.Series()) == self.attrs.get("resolution")

    def _format_bounds(self) -> pd.DataFrame:
        table = pd.DataFrame(self)
        if not (is_bound := self._find_bounds()).any():
            return table
        text = table[_COLUMN].map("{:.6g}".format, na_action="ignore")
        return table.assign(**{_COLUMN: text.mask(is_bound, f"<{self.attrs['resolution']:.3g}")})
