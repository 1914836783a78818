# pyright: reportMissingImports=false
"""Runs every configuration of an autotuned kernel, since any may be the fastest on some card."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from .driver import Effect, SimulatorDriver

_DROPPED = OutOfResources, CompileTimeAssertionFailure, PTXASError
"""The autotuner passes over a configuration that raises one of these."""
_REAL_RUN = Autotuner.run


def _form(value: Any) -> Any:
    value = getattr(value, "base", value)
    if hasattr(value, "shape") and hasattr(value, "stride"):
        return tuple(value.shape), value.stride(), value.dtype
    return value if isinstance(value, int | str | None) else type(value)


class EveryConfiguration:
    def __init__(self, driver: SimulatorDriver) -> None:
        self._driver = driver
        self._tuned: set[Any] = set()
        self._usable: dict[Any, list[Any]] = {}
        self.choice = 0
        """Each kernel takes the configuration of this rank among its usable ones."""
        self.chosen: dict[str, str] = {}
        """The configuration that each kernel last took."""

    @property
    def most(self) -> int:
        return max(map(len, self._usable.values()), default=0)

    def _tried(self, tuner: Any, args: Any, kwargs: Any, is_tuning: bool) -> list[Any]:
        """The usable configurations. Those that write least come first, so that gaps show.

        When Triton would be tuning, the trials change the tensors as they would on a card.
        """
        __tracebackhide__ = True
        driver, written = self._driver, {}
        configs = tuner.prune_configs(kwargs)
        if len(configs) == 1:
            return configs

        def trial(call: Any, **_: Any) -> list[float]:
            call()
            written[config] = driver.newly_written
            return [0.0] * 3

        effect = Effect.OVERWRITES if is_tuning else Effect.NONE
        with (
            mock.patch.object(driver, "effect", effect),
            mock.patch.dict(vars(tuner), do_bench=trial),
        ):
            for config in configs:
                if is_tuning:
                    tuner._bench(*args, config=config, **kwargs)
                    continue
                settings = kwargs | config.all_kwargs()
                if config.pre_hook:
                    config.pre_hook(tuner.nargs | settings)
                with suppress(*_DROPPED):
                    trial(lambda settings=settings: tuner.fn.run(*args, **settings))
        usable = sorted(written, key=written.__getitem__) or configs[:1]
        if is_tuning:
            tuner.pre_hook(tuner.nargs | kwargs | usable[0].all_kwargs(), reset_only=True)
        return usable

    def _choose(self, tuner: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        given = {k: x for k, x in (tuner.nargs | kwargs).items() if k in tuner.arg_names}
        types = [x.dtype for x in given.values() if hasattr(x, "dtype")]
        key = tuner, *(given.get(name) for name in tuner.keys), *types
        # Triton keeps a choice for all the sizes that its key leaves out, so each is tried.
        case = key, *map(_form, given.values())
        if case not in self._usable:
            self._usable[case] = self._tried(tuner, args, kwargs, key not in self._tuned)
            self._tuned.add(key)
        config = self._usable[case][self.choice % len(self._usable[case])]
        self.chosen[tuner.base_fn.__name__] = str(config)
        return config

    @contextmanager
    def active(self) -> Iterator[None]:

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if len(tuner.configs) == 1:
                return _REAL_RUN(tuner, *args, **kwargs)
            with mock.patch.object(tuner, "configs", [self._choose(tuner, args, kwargs)]):
                return _REAL_RUN(tuner, *args, **kwargs)

        with mock.patch.object(Autotuner, "run", run):
            yield
