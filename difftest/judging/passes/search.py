"""Compares each stage of a compilation with the first, and names the pass at which they differ."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ....ir import ExecutionError, HloError, InputError, Instruction, Module, UnsupportedError
from ....ir.values import elided_constant_error
from ...backends.base import Backend, HasDumps
from ...bounds.profile import optimizing
from ...evidence.compare import same_bits
from ...evidence.expectation import Expectation
from ...evidence.partitioned import Partitioned
from ...evidence.policy import Blame, Policy
from ...inputs.arguments import with_filled_constants
from ...inputs.ledger import Draw
from ...oracle.check import Check
from ...oracle.verdict import Verdict
from ...process.progress import doing
from ...transform.runs import DeviceArgs
from ...transform.sources import original, source_of
from ...transform.surgery import without_calls
from ..checking import concluded, is_partition_of, prepared, same_signature
from ..draws import is_off, telling_draws
from .dumps import Stage, changing, dumped_modules
from .running import StageBackend, with_signature_of

_POLICY = Policy(repeat=1, blame=Blame.BRIEF)
_BACKEND = StageBackend()


@dataclass(frozen=True)
class PassVerdict:
    module: str
    verdict: Literal["pass", "fail", "inconclusive", "unsupported", "error"]
    message: str
    """A summary in one line."""
    made_by: str | None = None
    """The pass that first changes the meaning."""
    culprit: str | None = None
    source: str | None = None
    file: str | None = None
    detail: str = ""


class _Known(NamedTuple):
    """A stage that has been run."""

    module: Module
    """The module, with values made up for its elided constants."""
    elided: frozenset[Any]
    results: Any = None


def _known(module: Module, seed: int) -> _Known:
    if not elided_constant_error(module):
        return _Known(module, frozenset())
    constants = (op for op in module.entry.walk() if op.opcode == "constant")
    elided = frozenset((op.name, op.shape) for op in constants if op.attr("value") is None)
    return _Known(with_filled_constants(module, seed, by_shape=True), elided)


def _narrow_products(module: Module) -> set[Any]:
    products = (op for op in module.entry.walk() if op.opcode in ("dot", "convolution"))
    return {x.shape.type for op in products for x in op.operands if x.shape.type.name == "bf16"}


def _name(stage: Stage) -> str:
    return stage.made_by or f"what ran before {stage.file.name}"


class _Walk:
    """Goes through the stages on one set of arguments."""

    def __init__(self, first: _Known, draw: Draw | DeviceArgs) -> None:
        self._draw = draw if isinstance(draw, Draw) else None
        self._restart(first, draw.device_args if isinstance(draw, Draw) else draw)

    def is_off(self, verdict: Verdict) -> bool:
        return is_off(verdict, self._draw)

    def _restart(self, stage: _Known, device_args: DeviceArgs) -> None:
        self.expected = Expectation(
            stage.module, device_args, optimizing(_BACKEND.profile), _POLICY
        )
        self.before = stage._replace(results=self.expected.reference)
        self.whole = stage.module
        """The last stage of global arrays, which has the shardings that XLA chose."""

    def _backend(self, module: Module) -> Backend:
        if is_partition_of(module, self.expected.module, self.expected.device_args):
            return Partitioned(_BACKEND, module, self.whole)
        if not same_signature(module, self.expected.module):
            raise UnsupportedError("it changes the shapes of the arguments or the result")
        return _BACKEND

    def _arguments(self, backend: Backend) -> DeviceArgs:
        given = self.expected.device_args
        return backend.shards(given) if isinstance(backend, Partitioned) else given

    def _against_before(self, module: Module, backend: Backend) -> Verdict:
        """Compare a stage with the one before it, which is alike enough to name a culprit."""
        before = self.before.module
        if (
            isinstance(backend, Partitioned)
            and same_signature(module, before)
            and before is not self.whole
        ):
            return concluded(prepared(module, self._arguments(backend), _BACKEND, _POLICY, before))
        return concluded(prepared(module, self.expected.device_args, _BACKEND, _POLICY, before))

    def judge(self, stage: _Known, is_midway: bool) -> Verdict:
        """Judge one stage, or raise HloError if it cannot be run."""
        module = with_signature_of(self.expected.module, stage.module)
        backend, verdict = self._backend(module), Verdict("pass", "", "")
        check, results = Check(self.expected, backend, module), None
        with suppress(ExecutionError):  # The check distinguishes a hang from a limit.
            results = backend.run(module, self.expected.device_args)
        if results is None or not same_bits(results, self.before.results):
            verdict = concluded(check)
        if (
            verdict.failure not in (None, "wrong result", "hang")
            or verdict.verdict == "unsupported"
        ):
            raise UnsupportedError(verdict.message)
        if not verdict and self.before.module is not self.expected.module:
            near = self._against_before(module, backend)
            verdict = near if near.failure or not verdict.failure else verdict
        if not verdict and is_midway:
            return verdict
        if verdict.verdict != "pass" and (excuse := self._excuse(stage)):
            self._restart(stage._replace(module=module), self._arguments(backend))
            return replace(verdict, verdict="inconclusive", failure=None, message=excuse)
        # A stage that is clearly off must not vouch for the later ones that agree with it.
        if not verdict.failure and not self.is_off(verdict):
            self.before = _Known(module, stage.elided, results)
            self.whole = self.whole if isinstance(backend, Partitioned) else module
        return verdict

    def _excuse(self, stage: _Known) -> str:
        if stage.elided != self.before.elided:
            return "it changes constants that are printed as {...}; add --xla_dump_large_constants"
        if _narrow_products(stage.module) - _narrow_products(self.before.module):
            return "it narrows a product's operands to bf16, as a TPU's default precision allows"
        return ""


def _replaced(before: Module, after: Module) -> Instruction:
    """Return the last instruction that the pass took out or changed."""

    def outline(op: Instruction) -> tuple[Any, ...]:
        return op.name, op.opcode, op.shape, op.attr("backend_config")

    kept = set(map(outline, after.entry.walk()))
    plumbing = ("tuple", "get-tuple-element", "parameter", "call", "fusion")
    ops = [op for op in before.entry.walk() if op.opcode not in plumbing] or [before.entry.root]
    return next((op for op in reversed(ops) if outline(op) not in kept), ops[-1])


def _failure(
    name: str, stage: Stage, verdict: Verdict, modules: Sequence[Module], unjudged: Sequence[Stage]
) -> PassVerdict:
    before, after, first = modules
    named = (x for m in (before, first) for x in m.entry.walk() if x.name == verdict.culprit)
    op = next(named, None) or _replaced(before, after)
    flat = without_calls(before)
    source = verdict.source or source_of(flat, original(flat, op))
    # The conversion for XLA renames each instruction, and records its old name as its source.
    if own := next((x for x in first.entry.walk() if x.name == source), None):
        op, source = own, source_of(first, own)
    others = list(dict.fromkeys(_name(x) for x in unjudged if _name(x) != _name(stage)))
    message = (
        f"{_name(stage)}{f' (or {others[-1]}, which could not be judged)' if others else ''} "
        f"first changes the meaning, at {op!r}{f', from {source}' if source else ''}"
    )
    return PassVerdict(
        name, "fail", message, stage.made_by, op.name, source, str(stage.file), str(verdict)
    )


def _loaded(stages: Sequence[Stage], seed: int) -> Iterator[tuple[Stage, _Known | HloError]]:
    for stage in stages:
        doing(f"judging {stage.file.name}")
        try:
            yield stage, _known(stage.load(), seed)
        except HloError as error:
            yield stage, error


def _searched(
    name: str,
    first: _Known,
    stages: Sequence[Stage],
    draws: Sequence[Draw | DeviceArgs],
    seed: int,
    deadline: float,
) -> PassVerdict:
    """Search every draw. The first must give evidence, and the others must not be clearly off."""
    walks = [_Walk(first, draws[0])]
    for draw in draws[1:]:
        with suppress(HloError):
            walks.append(_Walk(first, draw))
    unjudged: list[Stage] = []
    doubt = lasting = None
    for stage, known in _loaded(stages, seed):
        if time.monotonic() > deadline:
            return PassVerdict(name, "inconclusive", f"the time ran out at {_name(stage)}")
        reason = ""
        for walk in walks:
            before, baseline = walk.before.module, walk.expected
            try:
                if isinstance(known, HloError):
                    raise known
                verdict = walk.judge(known, stage.is_midway)
            except HloError as error:
                verdict = Verdict("unsupported", "", "", message=str(error))
            if verdict.failure and not stage.is_midway and not isinstance(known, HloError):
                modules = before, known.module, baseline.module
                return _failure(name, stage, verdict, modules, unjudged)
            if not verdict and (walk is walks[0] or walk.is_off(verdict)):
                reason = f"{_name(stage)} could not be judged: {verdict.message or verdict.failure}"
                found = PassVerdict(name, "inconclusive", reason.splitlines()[0], stage.made_by)
                doubt = doubt or replace(found, file=str(stage.file), detail=reason)
                lasting = lasting or (doubt if walk.expected is not baseline else None)
                if verdict.verdict == "unsupported":
                    break
        # A later stage that agrees with the first vouches for all that lie between.
        unjudged, doubt = ([*unjudged, stage], doubt) if reason else ([], None)
    message = f"no pass changes the meaning, in {len(stages):,} stages that change the module"
    return lasting or doubt or PassVerdict(name, "pass", message)


def first_wrong_pass(
    name: str,
    stages: Sequence[Stage],
    arguments: Any,
    seed: int = 0,
    devices: int | None = None,
    source: Module | None = None,
    deadline: float = math.inf,
) -> PassVerdict:
    """Search the stages for the first pass that changes the module's meaning.

    `arguments` takes the first module, and returns each device's arguments or None. `source` is the
    module that the compiler was given, if that is known.
    """
    stages = list(changing(stages))
    try:
        first = _known(source or stages.pop(0).load(), seed)
        given = arguments(first.module)
        draws, unexercised = ([given], "") if given else telling_draws(first.module, seed, devices)
        found = _searched(name, first, stages, draws, seed, deadline)
    except HloError as error:
        outcome = "unsupported" if isinstance(error, UnsupportedError) else "error"
        return PassVerdict(name, outcome, str(error).splitlines()[0], detail=str(error))
    if found.verdict == "pass" and unexercised:
        return PassVerdict(name, "inconclusive", unexercised)
    return found


def wrong_pass_of(
    name: str, module: Module, device_args: DeviceArgs, backend: HasDumps, seconds: float = math.inf
) -> PassVerdict:
    """Have the backend dump its passes, and search them within the time limit."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        # The stages that were dumped before the error may explain it.
        with suppress(ExecutionError, UnsupportedError):
            backend.dump(module, device_args, Path(folder))
        stages = []
        with suppress(InputError):
            stages = max(dumped_modules(Path(folder)).values(), key=len)
            stages[0] = stages[0]._replace(made_by=stages[0].made_by or "conversion to StableHLO")
        found = first_wrong_pass(
            name, stages, lambda _: device_args, source=module, deadline=deadline
        )
    return replace(found, file=found.file and Path(found.file).name)
