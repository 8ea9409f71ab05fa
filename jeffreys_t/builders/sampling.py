"""`pm.sample` on a builder's model, for `fit(sampler=...)`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import pymc as pm
from xarray import DataTree

from jeffreys_t.utils.typing import Seed
from jeffreys_t.utils.validation import check_choice


def sample_model(
    model: pm.Model,
    sampler: str,
    *,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int | None,
    random_seed: Seed,
    progressbar: bool,
) -> DataTree:
    """Run `pm.sample`, raising on an interrupt. The caller checks convergence."""
    check_choice("sampler", sampler, ["pymc", "nutpie", "numpyro"])
    options = {}
    if sampler == "numpyro":
        options["nuts"] = {"chain_method": _select_jax_chain_method(chains)}
    with _raise_on_interrupt():
        return pm.sample(
            draws,
            model=model,
            nuts_sampler=sampler,
            tune=tune,
            chains=chains,
            cores=cores,
            random_seed=random_seed,
            progressbar=progressbar,
            quiet=not progressbar,
            compute_convergence_checks=False,
            **options,
        )


def _select_jax_chain_method(chains: int) -> str:
    """Select parallel chains if JAX has a device for each, and vectorized chains otherwise."""
    if not find_spec("numpyro"):
        raise ImportError('sampler="numpyro" needs JAX and NumPyro: pip install "jeffreys_t[jax]".')
    # This import configures multiple CPU devices, unless JAX has already started.
    from pymc.sampling.jax import jax

    return "parallel" if jax.local_device_count() >= chains else "vectorized"


class _Interrupt(BaseException):
    """An interrupt that PyMC and nutpie do not catch and convert to a partial trace."""


@contextmanager
def _raise_on_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT, even if the code in the block would catch it."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield  # No KeyboardInterrupt can arrive.
        return
    was_interrupted = False

    def handle_sigint(*arguments: Any) -> None:
        nonlocal was_interrupted
        try:
            previous_handler(*arguments)
        except KeyboardInterrupt:
            was_interrupted = True
            raise _Interrupt from None

    signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if was_interrupted:  # Compiled code may have wrapped the exception in one of its own.
            raise KeyboardInterrupt from None
