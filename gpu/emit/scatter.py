"""Scatters into flat arrays, one thread per update. The output already holds the operand."""

from ...ir import Computation, Instruction
from ..analysis.indexing import Index
from ..analysis.monoids import monoid_opcodes
from ..codegen.elements import Elements, unsupported
from ..codegen.kernel import block_size
from ..codegen.scalars import ctype, from_memory, to_memory
from ..lower.indexing import is_flat_scatter
from ..options import Options
from .steps import Step

_WORDS = ("s32", "u32", "s64", "u64")
_NATIVE_ATOMICS = {
    "add": ("atomicAdd", (*_WORDS, "f32", "f64")),
    "maximum": ("atomicMax", _WORDS),
    "minimum": ("atomicMin", _WORDS),
    "and": ("atomicAnd", _WORDS),
    "or": ("atomicOr", _WORDS),
    "xor": ("atomicXor", _WORDS),
}


def emit_scatter(fusion: Computation, hero: Instruction, options: Options) -> list[Step]:
    if not is_flat_scatter(hero):
        raise unsupported(hero, "it has not been flattened")
    e, count = Elements.of_fusion(fusion), len(hero.operands) // 2
    code, kernel, combiner = e.code, e.kernel, hero.attr("to_apply")
    places, updates = hero.operands[count], hero.operands[count + 1 :]
    total, types = places.shape.size, [update.shape.type for update in updates]
    blocks, item = kernel.each(total, block_size(total))
    place = e.at(places, (item,))
    code.line(f"if ({place} < 0 || {place} >= {hero.operands[0].shape.size}) return;")

    def updates_at(position: Index) -> list[str]:
        return [e.at(update, (position,)) for update in updates]

    def old_values() -> list[str]:
        return [kernel.read_output(n, place) for n in range(count)]

    results: list[str] = []
    if hero.attr("unique_indices"):
        strategy, results = "unique", e.combine(combiner, old_values(), updates_at(item))
    elif hero.attr("indices_are_sorted"):
        # The first thread of each run of equal places folds the whole run, in order.
        with code.when(f"{item} > 0"):
            code.line(f"if ({e.at(places, (code.narrowed(item - 1, total),))} == {place}) return;")
        strategy, results = "sorted", e.variables(types, old_values())
        with code.loop(total, item) as position:
            code.line(f"if ({e.at(places, (position,))} != {place}) break;")
            code.assign(results, e.combine(combiner, e.current(results), updates_at(position)))
    else:
        (element,), (update,), address = types, updates_at(item), f"{kernel.output(0)} + {place}"
        function, native = _NATIVE_ATOMICS.get((monoid_opcodes(combiner) or [""])[0], ("", ()))
        if element.name in native and options.scatter != "cas":
            # For these, CUDA has only the unsigned 64-bit form, which gives the same bits.
            word = (
                "u64"
                if element.name == "s64" and function[6:] not in ("Max", "Min")
                else ctype(element)
            )
            strategy = "atomic"
            code.line(f"{function}(({word}*)({address}), {word}({update}));")
        else:
            strategy = "cas"
            with code.block(
                f"const auto combine = [&]({ctype(element)} stored) -> {ctype(element)}"
            ):
                (result,) = e.combine(
                    combiner, [e.let(element, from_memory(element, "stored"))], [update]
                )
                code.line(f"return {to_memory(element, result)};")
            code.line(f"; atomic_update({address}, combine);")
    for n, result in enumerate(results):
        kernel.store(n, place, result)
    return [Step(kernel.finish(f"{strategy}_scatter", blocks, block_size(total)))]
