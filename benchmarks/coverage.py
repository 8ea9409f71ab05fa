"""Run the coverage study of docs/coverage.md, and print its tables and draw its plot.

python -m benchmarks.coverage             # About 40 minutes on two cores.
python -m benchmarks.coverage --resume    # Run only what the stored results lack.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jeffreys_t as jt
from benchmarks.report import DOCS, format_markdown

RESULTS = DOCS / "coverage.csv"
SIZES, COLUMNS, TRUE_NUS = (30, 100, 1000), 5, (1, 2, 4, 10, 30)
SYMBOLS = {"sigma": "σ", "nu": "ν"}


def build_jeffreys_rule_options(*nu_mins):
    return {f"nu_min {x}": {"prior": "jeffreys_rule", "nu_min": x} for x in nu_mins}


def compute_suggested_nu_min(n):
    return COLUMNS / (n - COLUMNS) + max(0.1, 3 / (n - COLUMNS))


def build_prior_options(n):
    return {
        "independence Jeffreys": {},
        "Jeffreys-rule": {"prior": "jeffreys_rule", "nu_min": compute_suggested_nu_min(n)},
        "Gamma(2, 0.1)": {"prior": "gamma"},
        "exponential(0.1)": {"prior": "exponential"},
        "normal model": {"family": "normal"},
    }


# At n = 30, ν* is 0.2 and the guard suggests 0.32. At 0.25 most Cauchy fits do not converge.
STUDIES = [
    *((n, build_prior_options(n)) for n in SIZES),
    (SIZES[0], build_jeffreys_rule_options(0.5, 0.9)),
]


def run_missing_cells(table):
    """Add the cells that `table` lacks, and save it after each."""
    with ProcessPoolExecutor() as executor:
        for (n, prior_options), nu in product(STUDIES, TRUE_NUS):
            if (
                table["n"].eq(n) & table["true_nu"].eq(nu) & table["prior"].isin(prior_options)
            ).any():
                continue
            X = np.random.default_rng(n).normal(size=(n, COLUMNS - 1))
            cell = jt.coverage_study(
                X, nu=nu, priors=prior_options, replicates=1000, executor=executor, random_seed=n
            )
            table = pd.concat([table, cell.assign(n=n)])
            table.to_csv(RESULTS, index=False, float_format="%.4g")


def tabulate_measure(table, measure, parameter):
    """Pivot `measure` to (prior, n) by true ν. The value for β is the mean over its five terms."""
    rows = table[table["parameter"].map(SYMBOLS).fillna("β") == parameter]
    return rows.pivot_table(measure, ["prior", "n"], "true_nu", sort=False)


def format_table(values, label, digits):
    cells = values.map(f"{{:.{digits}f}}".format).rename(columns="ν = {:g}".format)
    return format_markdown(cells.set_axis([label.format(*key) for key in values.index]))


def format_tables(table):
    """Yield the title and the Markdown of each table of docs/coverage.md."""
    has_nu_min = table["prior"].str.startswith("nu_min")
    main, small = table[~has_nu_min], table[~has_nu_min & (table["n"] == SIZES[0])]
    suggested = small[small["prior"] == "Jeffreys-rule"]
    nu_min_rows = pd.concat(
        [
            table[has_nu_min],
            suggested.assign(prior=f"nu_min {compute_suggested_nu_min(SIZES[0]):g}"),
        ]
    ).sort_values("prior", kind="stable")
    for symbol in "βσν":
        values = 100 * tabulate_measure(main, "coverage", symbol)
        yield f"Coverage of {symbol}, %", format_table(values, "{}, n = {:,}", 1)
    for measure, symbol in product(("width", "error"), "βν"):
        yield (
            f"Median {measure} for {symbol}",
            format_table(tabulate_measure(small, measure, symbol), "{}", 2),
        )
    by_nu_min = {
        symbol: 100 * tabulate_measure(nu_min_rows, "coverage", symbol) for symbol in "νσβ"
    }
    failed = nu_min_rows.assign(percent=100 * nu_min_rows["unconverged"] / nu_min_rows["fits"])
    by_nu_min["unconverged"] = tabulate_measure(failed, "percent", "ν")
    yield "By nu_min, %", format_table(pd.concat(by_nu_min), "{}, {}", 1)
    counts = table[table["parameter"] == "Intercept"].groupby("prior", sort=False)
    yield "Fits", format_markdown(counts[["fits", "refused", "unconverged"]].sum())


def plot_coverage(table):
    figure, axes = plt.subplots(
        3, 3, figsize=(10, 8), sharex=True, sharey="row", layout="constrained"
    )
    colors = {prior: f"C{k}" for k, prior in enumerate(build_prior_options(SIZES[-1]))}
    main = table[table["prior"].isin(colors)]
    for row, symbol in zip(axes, "βσν", strict=True):
        for (prior, n), line in (100 * tabulate_measure(main, "coverage", symbol)).iterrows():
            is_default = prior == "independence Jeffreys"
            style = {"color": colors[prior], "lw": 1 + 1.5 * is_default, "zorder": 2 + is_default}
            row[SIZES.index(n)].semilogx(line, "o-", ms=3, label=prior, **style)
        row[0].set_ylabel(f"coverage of {symbol}, %")
    for ax in axes.flat:
        ax.axhspan(93, 97, color="0.92", zorder=0)
        ax.spines[["top", "right"]].set_visible(False)
    for top, bottom, n in zip(axes[0], axes[-1], SIZES, strict=True):
        top.set_title(f"n = {n:,}")
        bottom.set(xlabel="true ν", xticks=TRUE_NUS, xticklabels=TRUE_NUS)
        bottom.minorticks_off()
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    figure.savefig(DOCS / "images" / "coverage.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true")
    empty = pd.DataFrame(columns=["n", "prior", "true_nu"])
    run_missing_cells(pd.read_csv(RESULTS) if parser.parse_args().resume else empty)
    results = pd.read_csv(RESULTS)
    for title, text in format_tables(results):
        print(f"{title}\n\n{text}\n")
    plot_coverage(results)
