"""Saving and loading: identical results, a file that ArviZ opens, and specific errors."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

import jeffreys_t as jt
from jeffreys_t.io import storage
from tests.example_fits import FAST_OPTIONS, FIT_OPTIONS, build_frame, get_example_fit


@dataclass(frozen=True)
class Gamma(jt.priors.ContinuousPrior):
    """A user-defined prior with the name of a built-in one."""

    title = "user-defined ({d:g})"
    d: float = 1.0

    def log_density(self, gap, xp=np):
        return -2 * xp.log(gap + self.d)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "größe fit.nc"


@pytest.fixture
def saved(path):
    get_example_fit("t").save(path)
    return path


def copy_fit():
    """Return a fit whose `idata` a test may modify."""
    return jt.Fit(get_example_fit("t").regression, get_example_fit("t").draws)


def assert_same_fit(loaded, fit, new):
    assert repr(loaded) == repr(fit)
    assert loaded.propriety == fit.propriety
    assert loaded.regression.prior == fit.regression.prior
    assert_frame_equal(loaded.summary(), fit.summary(), check_exact=True)
    for rows in (None, new):
        assert_frame_equal(loaded.predict(rows), fit.predict(rows), check_exact=True)
    xr.testing.assert_identical(loaded.idata, fit.idata)


@pytest.mark.parametrize("kind", FIT_OPTIONS)
def test_loaded_fit_gives_the_same_results(kind, path):
    fit = get_example_fit(kind)
    fit.save(path)
    assert_same_fit(jt.load(path), fit, build_frame(5, seed=1))


def test_every_prior_is_restored():
    for kind in jt.priors.BY_NAME.values():
        fit = jt.Fit(
            replace(get_example_fit("t").regression, prior=kind()), get_example_fit("t").draws
        )
        assert storage._deserialize_fit(storage._serialize_fit(fit), {})[1] == kind()


def test_load_runs_no_sampler_or_guard_and_imports_no_pymc(tmp_path):
    script = """
import sys
import jeffreys_t as jt
from jeffreys_t.guard import assessment
from jeffreys_t.sampling import posterior

executed = set()
sys.setprofile(lambda frame, event, _: executed.add(frame.f_code))
fits = {name: jt.load(name + ".nc") for name in ("t", "normal")}
sys.setprofile(None)
assert jt.load.__code__ in executed
executed_files = {code.co_filename for code in executed}
for module in (assessment, posterior):
    assert module.__file__ not in executed_files
results = fits["t"].summary(), fits["t"].predict(), jt.compare(fits)
assert "pymc" not in sys.modules
print(*(result.to_csv() for result in results), end="")
"""
    fits = {kind: get_example_fit(kind) for kind in ("t", "normal")}
    for kind, fit in fits.items():
        fit.save(tmp_path / f"{kind}.nc")
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    results = fits["t"].summary(), fits["t"].predict(), jt.compare(fits)
    assert run.stdout.decode() == " ".join(result.to_csv() for result in results)


def test_arviz_opens_the_file_and_may_write_it_again(saved, tmp_path):
    idata = az.from_netcdf(saved)
    assert_frame_equal(az.summary(idata), az.summary(get_example_fit("t").idata))
    idata.to_netcdf(tmp_path / "again.nc")
    idata.close()
    assert_same_fit(jt.load(tmp_path / "again.nc"), get_example_fit("t"), build_frame(2))


def test_user_additions_to_idata_round_trip(path):
    fit = copy_fit()
    fit.extend_idata()
    fit.idata["predictions"] = fit.predict_draws(build_frame(3)).to_dataset()
    fit.idata["notes/deep"] = xr.Dataset({"when": ("k", pd.date_range("2020", periods=2))})
    fit.idata.posterior["twice"] = 2 * fit.idata.posterior.sigma
    fit.idata.attrs = {
        "run": {"by": "me", "tries": [1, 2]},
        "final": True,
        "tags": ["a"],
        "x": None,
    }
    fit.save(path)
    loaded = jt.load(path)
    assert_same_fit(loaded, fit, build_frame(2))
    loaded.save(path)
    assert_same_fit(jt.load(path), fit, build_frame(2))


def test_special_names_multiindex_and_ties_round_trip(path):
    names = {"x1": "sigma", "x2": "a/b", "o": "größe", "w": "<b>x</b>"}
    data = build_frame().rename(columns=names).iloc[[0, 0, 0, *range(40)]]
    data.index = pd.MultiIndex.from_arrays([data.index, pd.to_datetime(np.arange(43) ** 2)])
    fit = jt.fit("y ~ sigma + `a/b` + größe + `<b>x</b>`", data, **FAST_OPTIONS)
    assert fit.propriety.exact_rows
    fit.save(path)
    loaded = jt.load(path)
    assert_same_fit(loaded, fit, data.iloc[:2])
    assert loaded.summary().index[1:5].tolist() == ["`sigma`", "a/b", "größe", "<b>x</b>"]
    assert "<b>x</b>" not in loaded._repr_html_()
    assert "&lt;b&gt;x&lt;/b&gt;" in loaded._repr_html_()


def test_fit_from_arrays_round_trips(path):
    X = build_frame()[["x1", "x2"]].to_numpy()
    fit = jt.fit(np.asfortranarray(X), build_frame().y.to_numpy(), family="normal")
    fit.save(str(path))
    assert_same_fit(jt.load(str(path)), fit, X[:3])


def test_user_defined_functions_and_priors_are_read_from_context(path):
    def take_absolute(values):
        return np.abs(values)

    fit = jt.fit(
        "y ~ take_absolute(x1)", build_frame(), prior=Gamma(d=np.float32(2.5)), **FAST_OPTIONS
    )
    fit.save(path)
    for context, missing in (
        ({"Gamma": Gamma}, "'take_absolute': take_absolute"),
        ({"take_absolute": take_absolute}, "'Gamma': Gamma"),
        ({"take_absolute": take_absolute, "Gamma": print}, "prior's class"),
    ):
        with pytest.raises(ValueError, match=missing):
            jt.load(path, context)
    assert_same_fit(
        jt.load(path, {"take_absolute": take_absolute, "Gamma": Gamma}), fit, build_frame(2)
    )
    with pytest.raises(TypeError, match="must map names"):
        jt.load(path, [take_absolute])


@pytest.mark.parametrize("part", ["design", "fit"])
def test_code_in_a_file_is_rejected_and_not_run(saved, tmp_path, part):
    marker_path = tmp_path / "ran"
    with xr.open_datatree(saved) as opened:
        tree = opened.load()
    group = tree["jeffreys_t"]
    record = json.loads(group[part].attrs[part])
    if part == "design":
        record["terms"][1] = [[f"open({str(marker_path)!r}, 'w')", False]]
    else:
        record |= {"prior_class": "check_choice", "prior": {}}
    group[part].attrs[part] = json.dumps(record)
    group.attrs["sha256"] = storage._compute_checksum(
        {k: v.to_dataset() for k, v in group.children.items()}
    )
    tree.to_netcdf(saved)
    with pytest.raises(ValueError, match="open" if part == "design" else "check_choice"):
        jt.load(saved)
    assert not marker_path.exists()


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.999])
def test_truncated_file_is_rejected(saved, fraction):
    content = saved.read_bytes()
    saved.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        jt.load(saved)


def test_file_with_converted_newlines_is_rejected(saved):
    saved.write_bytes(saved.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(ValueError, match="damaged"):
        jt.load(saved)


def test_changed_byte_is_detected(saved):
    content = saved.read_bytes()
    number = get_example_fit("t").draws["sigma"][0, 0].tobytes()
    for byte_index in (
        content.index(number),
        content.rindex(number),
        content.index(b'"nu_min": ') + 10,
    ):
        saved.write_bytes(
            content[:byte_index] + bytes([content[byte_index] ^ 1]) + content[byte_index + 1 :]
        )
        with pytest.raises(ValueError, match="damaged"):
            jt.load(saved)


def test_unrelated_newer_and_missing_files_are_rejected(saved):
    with h5py.File(saved, "r+") as file:
        file["jeffreys_t"].attrs["format_version"] = 99
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        jt.load(saved)
    get_example_fit("t").idata.to_netcdf(saved)
    with pytest.raises(ValueError, match=r"arviz\.from_netcdf"):
        jt.load(saved)
    with h5py.File(saved, "w") as file:
        file["matrix"] = np.eye(2)
    with pytest.raises(ValueError, match="not a netCDF"):
        jt.load(saved)
    build_frame().to_pickle(saved)
    with pytest.raises(ValueError, match="not a netCDF"):
        jt.load(saved)
    with pytest.raises(FileNotFoundError):
        jt.load(saved.with_name("absent.nc"))
    with pytest.raises(TypeError):
        jt.load(io.BytesIO())


def test_failed_save_is_atomic(saved, monkeypatch):
    before, fit = saved.read_bytes(), copy_fit()
    fit.idata["odd"] = xr.Dataset({"thing": ("k", np.array([object()]))})
    with pytest.raises(ValueError, match=r"netCDF cannot.*thing"):
        fit.save(saved)

    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        get_example_fit("normal").save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


def test_saving_keeps_a_link_and_permissions_and_explains_bad_paths(saved, tmp_path):
    saved.chmod(0o600)
    (link := tmp_path / "link.nc").symlink_to(saved)
    get_example_fit("normal").save(link)
    assert jt.load(saved).spec.is_conjugate
    assert saved.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="no directory"):
        get_example_fit("t").save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(IsADirectoryError, match="is a directory"):
        get_example_fit("t").save(tmp_path)


def test_write_beyond_the_file_size_limit_raises_os_error_without_a_crash(saved):
    script = """
import errno, gc, resource, sys
import jeffreys_t as jt

fit = jt.load(sys.argv[1])
for max_bytes in (0, 3000, 60_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))
    try:
        fit.save(sys.argv[1])
    except OSError as error:
        print(errno.errorcode[error.errno], error.filename == sys.argv[1])
    gc.collect()
"""
    before = saved.read_bytes()
    run = subprocess.run(
        [sys.executable, "-B", "-c", script, saved], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "EFBIG True\n" * 3, "")
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640, 0o666], ids=oct)
def test_temporary_file_is_never_more_readable_than_the_target(saved, mode, monkeypatch):
    saved.chmod(mode)
    temporary_modes = []
    monkeypatch.setattr("os.fsync", lambda fd: temporary_modes.append(os.fstat(fd).st_mode & 0o777))
    get_example_fit("normal").save(saved)
    assert temporary_modes == [mode & 0o600]
    assert saved.stat().st_mode & 0o777 == mode


def test_new_file_has_the_default_permissions(saved, tmp_path):
    (reference := tmp_path / "reference").touch()
    assert saved.stat().st_mode == reference.stat().st_mode


@pytest.mark.parametrize(
    "attributes",
    [
        {"units": "weeks since enrolment"},
        {"units": "days since 2000-01-01", "calendar": "noleap"},
        {"units": "seconds", "long_name": "time", "valid_range": [0, 9], "checked": True},
        {"scale_factor": np.float32(0.5), "add_offset": 10, "_Unsigned": "true"},
        {"_FillValue": 1, "missing_value": 2},
        {"coordinates": "count", "bounds": "count", "dtype": "bool", "_Encoding": "ascii"},
        {"NAME": "a", "CLASS": "b", "jeffreys_t_attributes": "c", "grid_mapping": "d"},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_cf_attributes_round_trip_and_change_no_value(path, attributes):
    fit = copy_fit()
    variables = {
        "dose": [1.0, 2.0, np.nan],
        "count": [1, 2, -3],
        "treated": [True, False, True],
        "site": ["a", "b", "c"],
        "date": pd.date_range("2020", periods=3),
        "duration": pd.to_timedelta([1, 2, 3], "h"),
    }
    fit.idata["visits"] = xr.Dataset(
        {name: ("k", values, attributes) for name, values in variables.items()}
        | {"total": ((), 1.0, attributes)},
        {"k": ("k", [1, 2, 3], attributes), "room": ("k", [4, 5, 6], attributes)},
        attributes,
    )
    expected = fit.idata.copy(deep=True)
    fit.save(path)
    xr.testing.assert_identical(fit.idata, expected)
    xr.testing.assert_identical(jt.load(path).idata, expected)
    with az.from_netcdf(path) as idata:
        xr.testing.assert_equal(idata["visits"].to_dataset(), expected["visits"].to_dataset())
