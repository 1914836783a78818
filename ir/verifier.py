"""Checks that a module is well formed."""

from collections.abc import Sequence
from typing import NoReturn
from weakref import WeakSet

from .attributes import Alias
from .errors import HloError, InputError, VerifyError
from .module import Computation, Instruction, Module
from .ops import RULES, infer_shape
from .ops.collective import HAS_GLOBAL_IDS
from .scanner import suggestion
from .shapes import Shape
from .sharding import Kind, Sharding

_ON_ANY_INSTRUCTION = frozenset(
    """metadata sharding frontend_attributes backend_config control-predecessors statistics
    origin parameter_replication""".split()
)
_verified: WeakSet[Module] = WeakSet()


def require_module(value: object) -> None:
    """Raise InputError if a caller has passed something else for a module, such as its path."""
    if not isinstance(value, Module):
        raise InputError(
            f"expected a module, not a {type(value).__name__}; "
            "ir.load reads one from a file, and ir.parse from text"
        )


def verify(module: Module) -> None:
    """Raise VerifyError at the first rule that `module` breaks."""
    require_module(module)
    if module in _verified:
        return
    if min(module.replica_count, module.num_partitions) < 1:
        raise VerifyError("replica_count and num_partitions must be positive", module.location)
    for computation in module.computations:
        _check_structure(computation)
        for op in computation.instructions:
            _check_instruction(op)
            if RULES[op.opcode].family == "collective":
                _check_device_ids(op, module)
    _check_channels(module)
    _check_entry(module)
    _verified.add(module)


def _fail(op: Instruction, message: str) -> NoReturn:
    raise VerifyError(f"%{op.name} ({op.opcode}): {message}", op.location)


def _check_structure(computation: Computation) -> None:
    defined: dict[str, Instruction] = {}
    for op in computation.instructions:
        for operand in op.operands:
            if defined.get(operand.name) is not operand:
                _fail(op, f"%{operand.name} is not defined before this use")
        for name in (op.attr("control-predecessors") or "").strip("{}").replace(",", " ").split():
            if name.removeprefix("%") not in defined:
                _fail(op, f"control predecessor {name} is not defined before this use")
        if defined.setdefault(op.name, op) is not op:
            _fail(op, "its name is used twice")
    if defined.get(computation.root.name) is not computation.root:
        _fail(computation.root, f"the root is not in {computation.name}")
    for number, parameter in enumerate(computation.parameters):
        if parameter.attr("number") != number:
            _fail(parameter, f"parameters must be numbered from 0 without gaps; expected {number}")


def _check_instruction(op: Instruction) -> None:
    rule = RULES[op.opcode]
    for name in op.attributes:
        if (
            name not in _ON_ANY_INSTRUCTION
            and name not in rule.required
            and name not in rule.optional
        ):
            known = [*rule.required, *rule.optional, *_ON_ANY_INSTRUCTION]
            _fail(op, f"has no attribute {name}{suggestion(name, known)}")
    # With a `?` dimension there is nothing to check the sizes against, and no executor runs such a
    # module.
    if not any(x.shape.totals.is_unbounded for x in (op, *op.operands)):
        expected = infer_shape(op)
        if expected != op.shape:
            _fail(op, f"the result must be {expected}, not {op.shape}")
    # An asynchronous op's aliases are those of what it wraps.
    aliases = not op.opcode.startswith("async") and op.attr("output_to_operand_aliasing")
    operands = [x.shape for x in op.operands]
    if aliases and (problem := _alias_problem(aliases, operands, op.shape, op.opcode == "fusion")):
        _fail(op, problem)
    if "sharding" in op.attributes:
        _shardings(op)
    if op.opcode == "while":
        body, condition = op.attr("body"), op.attr("condition")
        _check_same_sharding(op, [op, body.root, *body.parameters, *condition.parameters])
    elif op.opcode == "conditional":
        _check_same_sharding(op, [op, *(branch.root for branch in op.branches)])


def _shardings(op: Instruction) -> list[Sharding]:
    try:
        shardings, leaves = op.shardings, op.shape.leaves()
    except (ValueError, ArithmeticError, HloError) as error:
        _fail(op, f"bad sharding: {getattr(error, 'message', error)}")
    if len(shardings) != len(leaves):
        # XLA gives an empty tuple a sharding of its own, and an outfeed those of its operands.
        if "()" in str(op.shape) or op.opcode == "outfeed":
            return shardings
        _fail(op, f"the sharding has {len(shardings)} entries for {len(leaves)} arrays")
    for sharding, leaf in zip(shardings, leaves, strict=True):
        tiled = len(sharding.tiles) - len(sharding.trailing)
        if sharding.kind is Kind.TILED and leaf.is_array and tiled not in (0, leaf.rank):
            _fail(op, f"the sharding tiles {tiled} dimensions of {leaf}")
    return shardings


def _check_same_sharding(op: Instruction, related: Sequence[Instruction]) -> None:
    annotated = [i for i in related if "sharding" in i.attributes]
    for other in annotated[1:]:
        if _shardings(other) != _shardings(annotated[0]):
            first, second = (f"%{i.name} has {i.attr('sharding')}" for i in (annotated[0], other))
            _fail(op, f"shardings must agree, but {first} and {second}")


def _subshape(shape: Shape, path: Sequence[int]) -> Shape | None:
    for index in path:
        if index >= len(shape.elements):
            return None
        shape = shape.elements[index]
    return shape


def _alias_problem(
    aliases: Sequence[Alias], inputs: Sequence[Shape], result: Shape, may_share: bool = False
) -> str | None:
    for alias in aliases:
        output = _subshape(result, alias.output)
        source = _subshape(Shape.tuple_of(inputs), (alias.parameter, *alias.path))
        pair = f"output {list(alias.output)} with input {alias.parameter} at {list(alias.path)}"
        if output is None or source is None:
            return f"cannot alias {pair}: there is no such {'input' if output else 'output'}"
        if output.nbytes != source.nbytes:
            return f"cannot alias {pair}: {output} and {source} differ in size"
    if len({alias.output for alias in aliases}) < len(aliases):
        return "an output is aliased twice"
    if not may_share and len({(alias.parameter, alias.path) for alias in aliases}) < len(aliases):
        return "an input is aliased twice"
    return None


def _check_entry(module: Module) -> None:
    parameters, result = tuple(p.shape for p in module.entry.parameters), module.entry.root.shape
    problem = _alias_problem(module.attributes.get("input_output_alias", ()), parameters, result)
    if module.entry_shapes != (parameters, result):
        problem = f"entry_computation_layout does not match the entry, {parameters} -> {result}"
    if problem:
        raise VerifyError(problem, module.location)


def _check_device_ids(op: Instruction, module: Module) -> None:
    """Check ids against the device counts, where the module states them."""
    if op.attr("channel_id") is not None and op.attr("channel_id") < 0:
        _fail(op, "channel_id must not be negative")
    if op.attr("use_global_device_ids"):
        what, count = "devices", module.replica_count * module.num_partitions
    elif "channel_id" in op.attributes and op.opcode not in HAS_GLOBAL_IDS:
        what, count = "partitions", module.num_partitions
    else:
        what, count = "replicas", module.replica_count
    lists = op.attr("replica_groups") or op.attr("source_target_pairs") or ()
    largest = max((member for members in lists for member in members), default=0)
    if count > 1 and largest >= count:
        _fail(op, f"names id {largest}, but the module has {count} {what}")


def _check_channels(module: Module) -> None:
    """A channel that carries sends and receives carries nothing else."""
    first: dict[int, Instruction] = {}
    for op in (i for computation in module.computations for i in computation.instructions):
        if op.attr("channel_id") and not op.attr("is_host_transfer"):
            other = first.setdefault(op.attr("channel_id"), op)
            if len({i.opcode.startswith(("send", "recv")) for i in (op, other)}) > 1:
                _fail(
                    op,
                    f"shares channel {op.attr('channel_id')} with %{other.name} ({other.opcode})",
                )
