"""Rewrites the MLIR that compiler teams keep into a form that jaxlib can convert to HLO.

Each function takes jaxlib's `mlir.ir` as its first argument, and runs inside the module's context.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import ParseError, UnsupportedError

ELIDED = "hlocheck.elided"
"""The target of a custom call that stands for a constant whose values were not printed."""

_BLOB = re.compile(r'^\s*"?([^\s":]+)"?: "0x[0-9A-F]{8}([0-9A-F]*)"', re.M)
_RESHARDS = frozenset(
    f"sdy.{name}"
    for name in """all_gather all_reduce all_slice all_to_all collective_permute reduce_scatter
    replicated_to_unreduced sharded_to_unreduced""".split()
)


def walk(op: Any) -> Iterator[Any]:
    """Yield every op inside this one. The caller may erase the op that it was just given."""
    for region in op.regions:
        for block in region.blocks:
            for inner in [x.operation for x in block.operations]:
                yield from walk(inner)
                yield inner


def _replace(ir: Any, op: Any, name: str, **attributes: Any) -> None:
    place = {"loc": op.location, "ip": ir.InsertionPoint(op)}
    new = ir.Operation.create(name, [op.result.type], list(op.operands), attributes, **place)
    op.result.replace_all_uses_with(new.result)
    op.erase()


def _dense(ir: Any, digits: str, tensor: Any) -> Any:
    # A resource has a byte for each element, and hex text may not.
    if str(tensor.element_type) == "i1":
        values = np.frombuffer(bytes.fromhex(digits), np.uint8) != 0
        return ir.DenseElementsAttr.get(values.reshape(tensor.shape))
    bits = int(re.findall(r"\d+", str(tensor.element_type))[0])
    width = -(-bits // 8) * (2 if "complex" in str(tensor) else 1)
    if len(digits) != 2 * width * math.prod(tensor.shape):
        raise ValueError("MLIR would take the bytes of one element for those of all")
    return ir.Attribute.parse(f'dense<"0x{digits}"> : {tensor}')


def _holds_resource(ir: Any, op: Any) -> bool:
    if not op.name.endswith(".constant") or "value" not in op.attributes:
        return False
    try:
        value = op.attributes["value"]
    except TypeError:  # The bindings cannot wrap a dense attribute of complex numbers.
        return False
    return not isinstance(value, ir.DenseElementsAttr) and str(value).startswith("dense_resource")


def inline_resources(ir: Any, module: Any, file: str) -> None:
    """Turn each `dense_resource` constant into an ordinary one."""
    constants = [op for op in walk(module.operation) if _holds_resource(ir, op)]
    # The bindings cannot read a resource, but they can print it.
    blobs = dict(_BLOB.findall(str(module).rpartition("{-#")[2])) if constants else {}
    for op in constants:
        name = str(op.attributes["value"]).partition("<")[2].partition(">")[0].strip('"')
        if name not in blobs:
            target = ir.StringAttr.get(ELIDED)
            _replace(ir, op, "stablehlo.custom_call", call_target_name=target)
            continue
        try:
            op.attributes["value"] = _dense(ir, blobs[name], op.result.type)
        except (ir.MLIRError, ValueError):
            size = len(blobs[name]) // 2
            message = (
                f"in {file}, resource {name} has {size} bytes, which does not fit {op.result.type}"
            )
            raise ParseError(message) from None


def collectives_as_constraints(ir: Any, module: Any) -> None:
    """Shardy's collectives act on global arrays, so they change a sharding and never a value."""
    for op in walk(module.operation):
        if op.name in _RESHARDS:
            _replace(ir, op, "sdy.sharding_constraint", sharding=op.attributes["out_sharding"])


def drop_foreign_attributes(ir: Any, module: Any, strict: Any, file: str) -> None:
    """Drop the annotations of dialects that the context `strict` does not know."""

    def is_known(attribute: Any) -> bool:
        try:
            ir.Attribute.parse(str(attribute), strict)
        except ir.MLIRError:
            return False
        return True

    for op in [module.operation, *walk(module.operation)]:
        if not strict.is_registered_operation(op.name):
            raise UnsupportedError(f"{file} has the op {op.name}, which is not StableHLO's")
        for name in [name for name in op.attributes if name != "value"]:
            attribute = op.attributes[name]
            if name in ("arg_attrs", "res_attrs"):
                kept = [{x.name: x.attr for x in row if is_known(x.attr)} for row in attribute]
                op.attributes[name] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))
            elif not is_known(attribute):
                if name == "function_type":
                    raise UnsupportedError(f"{file} has types of another dialect: {attribute}")
                del op.attributes[name]
