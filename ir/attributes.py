"""Attribute values, and how each is read from text and written back."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .meshes import listed, number, read_axes, read_device_ids, read_mesh
from .scanner import Scanner


class Raw(str):
    """An attribute that hlocheck keeps as written."""

    __slots__ = ()


class WindowDim(NamedTuple):
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False


class ConvDims(NamedTuple):
    """Each side's axes: (batch, feature, *spatial), or (input, output, *spatial) for the kernel."""

    input: tuple[int, ...]
    kernel: tuple[int, ...]
    output: tuple[int, ...]


class Alias(NamedTuple):
    output: tuple[int, ...]
    parameter: int
    path: tuple[int, ...]
    kind: str = ""


class BlockScaling(NamedTuple):
    """The scaling of one factor of a dot-general. The indices refer to the op's operands."""

    side: str
    scale_idx: int
    zero_idx: int | None = None
    strides: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    block_sizes: tuple[int, ...] = ()


class Sparsity(NamedTuple):
    """A factor that stores `n` of every `m` elements, with their slots in operand `idx`."""

    side: str
    sparsity: tuple[int, ...]
    dimension: int = 0
    stride: int = 1
    idx: int | None = None


class ReplicaGroups(tuple[tuple[int, ...], ...]):
    """Explicit groups that remember a compact spelling."""

    text: str = ""


class Codec(NamedTuple):
    read: Callable[[str], Any]
    write: Callable[[Any], str]
    expected: str


def _inside(text: str, brackets: str = "{}") -> str:
    text = text.strip()
    if len(text) < 2 or text[0] + text[-1] != brackets:
        raise ValueError
    return text[1:-1].strip()


def _read_int(text: str) -> int:
    value = int(text)
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{value} does not fit in 64 bits")
    return value


def _split_ints(text: str, separator: str = ",") -> tuple[int, ...]:
    return tuple(map(_read_int, text.split(separator))) if text.strip() else ()


def _read_ints(text: str) -> tuple[int, ...]:
    return _split_ints(_inside(text))


def _write_ints(values: tuple[int, ...]) -> str:
    return f"{{{','.join(map(str, values))}}}"


def _items(text: str, pattern: str) -> list[re.Match[str]]:
    """Read the comma-separated matches that make up a braced list."""
    body = "".join(_inside(text).split())
    found = list(re.finditer(pattern, body))
    if ",".join(m[0] for m in found) != body:
        raise ValueError
    return found


def _read_int_lists(text: str) -> tuple[tuple[int, ...], ...]:
    return tuple(_read_ints(m[0]) for m in _items(text, r"\{[^{}]*\}"))


def _write_int_lists(lists: tuple[tuple[int, ...], ...]) -> str:
    return f"{{{','.join(map(_write_ints, lists))}}}"


def _read_slice(text: str) -> tuple[tuple[int, int, int], ...]:
    ranges = _items(text, r"\[(-?\d+):(-?\d+)(?::(-?\d+))?\]")
    return tuple((_read_int(m[1]), _read_int(m[2]), _read_int(m[3] or "1")) for m in ranges)


def _write_slice(ranges: tuple[tuple[int, int, int], ...]) -> str:
    parts = (f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in ranges)
    return f"{{{', '.join(parts)}}}"


def _read_padding(text: str) -> tuple[tuple[int, ...], ...]:
    dims = [_split_ints(part, "_") for part in text.split("x")]
    if any(len(dim) not in (2, 3) for dim in dims):
        raise ValueError
    return tuple((*dim, 0)[:3] for dim in dims)


def _write_padding(dims: tuple[tuple[int, int, int], ...]) -> str:
    fields = 3 if any(dim[2] for dim in dims) else 2
    return "x".join("_".join(map(str, dim[:fields])) for dim in dims)


_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


def _read_window(text: str) -> tuple[WindowDim, ...]:
    columns: dict[str, tuple[int, ...]] = {}
    for item in re.sub(r"\s*=\s*", "=", _inside(text)).split():
        key, value = item.split("=")
        per_dim = [_split_ints(part, "_") for part in value.split("x")]
        columns.update(zip(_WINDOW_FIELDS[key], zip(*per_dim, strict=True), strict=True))
    rows: Any = zip(*columns.values(), strict=True)
    return tuple(WindowDim(**dict(zip(columns, row, strict=True))) for row in rows)


def _write_window(window: tuple[WindowDim, ...]) -> str:
    parts = []
    for key, fields in _WINDOW_FIELDS.items():
        rows = [[int(getattr(dim, f)) for f in fields] for dim in window]
        default = [WindowDim._field_defaults.get(f) for f in fields]
        if any(row != default for row in rows):
            parts.append(f"{key}={'x'.join('_'.join(map(str, row)) for row in rows)}")
    return f"{{{' '.join(parts)}}}"


def _labels(letters: str, rank: int) -> str:
    return letters + "".join(map(str, range(rank - 2)))


def _read_dim_labels(text: str) -> ConvDims | Raw:
    if "?" in text:  # Only a custom call may leave a dimension without a label.
        _read_dim_labels(text.replace("?", ""))
        return Raw(text)
    sides = zip(re.split("_|->", text), ("bf", "io", "bf"), strict=True)
    return ConvDims(*(tuple(map(side.index, _labels(ab, len(side)))) for side, ab in sides))


def _write_dim_labels(dims: ConvDims | Raw) -> str:
    if isinstance(dims, Raw):
        return dims
    sides = [
        "".join(label for _, label in sorted(zip(axes, _labels(ab, len(axes)), strict=True)))
        for axes, ab in zip(dims, ("bf", "io", "bf"), strict=True)
    ]
    return f"{sides[0]}_{sides[1]}->{sides[2]}"


def _read_replica_groups(text: str) -> tuple[tuple[int, ...], ...]:
    if text.startswith("{"):
        return _read_int_lists(text)
    scanner = Scanner(text, "replica_groups")
    if scanner.accept("mesh"):
        mesh = read_mesh(scanner)
        ids = mesh.grid([read_axes(scanner, mesh)]).T
    else:
        count, size = listed(scanner, "[]", number)
        scanner.expect("<=")
        ids = np.reshape(read_device_ids(scanner), (count, size))
    groups = ReplicaGroups(map(tuple, ids.tolist()))
    groups.text = text
    return groups


def _read_aliases(text: str) -> tuple[Alias, ...]:
    pattern = r"(\{[\d,]*\}):(?:\((\d+),(\{[\d,]*\})(?:,(may-alias|must-alias))?\)|(\d+))"
    return tuple(
        Alias(_read_ints(m[1]), int(m[2] or m[5]), _read_ints(m[3] or "{}"), m[4] or "")
        for m in _items(text, pattern)
    )


def _write_aliases(aliases: tuple[Alias, ...]) -> str:
    parts = (
        f"{_write_ints(output)}: ({parameter}, {_write_ints(path)}{kind and ', ' + kind})"
        for output, parameter, path, kind in aliases
    )
    return f"{{{', '.join(parts)}}}"


def _per_side(kind: Any, example: str) -> Codec:
    """Make a reader of `{lhs={name=1 sizes=2x4} rhs={…}}`, which gives a tuple of `kind`."""

    def read(text: str) -> tuple[Any, ...]:
        side = r"(lhs|rhs)\s*=\s*\{([^{}]*)\}"
        if re.sub(side, "", _inside(text)).strip(" ,"):
            raise ValueError
        return tuple(kind(name, **dict(fields(body))) for name, body in re.findall(side, text))

    def fields(body: str) -> Iterator[tuple[str, Any]]:
        for name, value in (item.split("=") for item in body.replace(",", " ").split()):
            is_list = kind.__annotations__[name] == tuple[int, ...]
            yield name, _split_ints(value, "x") if is_list else _read_int(value)

    def write_side(config: Any) -> str:
        given = [(k, v) for k, v in config._asdict().items() if k != "side" and v not in (None, ())]
        words = (f"{k}={'x'.join(map(str, np.ravel(v)))}" for k, v in given)
        return f"{config.side}={{{' '.join(words)}}}"

    return Codec(read, lambda sides: f"{{{' '.join(map(write_side, sides))}}}", f"like {example}")


def _choice(*words: str) -> Codec:
    by_lower = {word.lower(): word for word in words}
    return Codec(lambda text: by_lower[text.lower()], str, f"one of {', '.join(words)}")


_INT = Codec(_read_int, str, "an integer")
_INTS = Codec(_read_ints, _write_ints, "a list of integers such as {0,1}")
_BOOL = Codec(
    {"true": True, "false": False}.__getitem__, lambda v: str(bool(v)).lower(), "true or false"
)
_ALIASES = Codec(_read_aliases, _write_aliases, "aliases such as { {0}: (1, {}) }")

_OPTIONAL_LISTS = """lhs_batch_dims lhs_contracting_dims rhs_batch_dims rhs_contracting_dims
    lhs_ragged_dims rhs_group_dims operand_batching_dims start_indices_batching_dims
    input_batching_dims scatter_indices_batching_dims dimensions""".split()
_REQUIRED_LISTS = """offset_dims collapsed_slice_dims start_index_map fft_length
    update_window_dims inserted_window_dims scatter_dims_to_operand_dims
    dynamic_slice_sizes shifts""".split()
_INTEGERS = """index iota_dimension index_vector_dim channel_id exponent_bits mantissa_bits k delta
    feature_index feature_group_count batch_group_count num_carries replica_count
    num_partitions""".split()
_FLAGS = """indices_are_sorted unique_indices use_global_device_ids is_stable is_reverse lower
    left_side unit_diagonal custom_call_has_side_effect is_host_transfer has_dynamic_root""".split()

CODECS: dict[str, Codec] = {
    **dict.fromkeys(_OPTIONAL_LISTS + _REQUIRED_LISTS, _INTS),
    **dict.fromkeys(_INTEGERS, _INT),
    **dict.fromkeys([*_FLAGS, "largest"], _BOOL),
    "slice_sizes": Codec(  # A collective-permute in place has a list for each slice.
        lambda text: _read_int_lists(text) if text.count("{") > 1 else _read_ints(text),
        lambda sizes: (_write_int_lists if np.ndim(sizes[:1]) > 1 else _write_ints)(sizes),
        _INTS.expected,
    ),
    "epsilon": Codec(float, repr, "a number"),
    "custom_call_target": Codec(lambda text: _inside(text, '""'), '"{}"'.format, "a string"),
    "direction": _choice("EQ", "NE", "LT", "LE", "GT", "GE"),
    "type": _choice("FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"),
    "fft_type": _choice("FFT", "IFFT", "RFFT", "IRFFT"),
    "transpose_a": _choice("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"),
    "distribution": _choice("rng_uniform", "rng_normal"),
    "slice": Codec(_read_slice, _write_slice, "ranges such as {[0:4], [1:9:2]}"),
    "padding": Codec(_read_padding, _write_padding, "padding such as 0_1x2_2_1"),
    "window": Codec(_read_window, _write_window, "a window such as {size=3x3 pad=1_1x0_0}"),
    "dim_labels": Codec(_read_dim_labels, _write_dim_labels, "labels such as b01f_01io->b01f"),
    "source_target_pairs": Codec(_read_int_lists, _write_int_lists, "pairs such as {{0,1}}"),
    "replica_groups": Codec(
        _read_replica_groups,
        lambda groups: getattr(groups, "text", "") or _write_int_lists(groups),
        "groups such as {{0,1},{2,3}} or [2,2]<=[4]",
    ),
    "block_scaling_config": _per_side(BlockScaling, "{lhs={scale_idx=2}}"),
    "sparsity_config": _per_side(Sparsity, "{rhs={sparsity=1x4 dimension=0 stride=1 idx=2}}"),
    "input_output_alias": _ALIASES,
    "output_to_operand_aliasing": _ALIASES,
}

CALLEES = frozenset(
    "to_apply calls condition body select scatter true_computation false_computation".split()
)
CALLEE_LISTS = frozenset(["branch_computations", "called_computations"])

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys([*_OPTIONAL_LISTS, "window", "padding", "replica_groups"], ()),
    **dict.fromkeys(_FLAGS, False),
    **dict.fromkeys(["block_scaling_config", "sparsity_config"], ()),
    "largest": True,
    "feature_group_count": 1,
    "batch_group_count": 1,
    "transpose_a": "NO_TRANSPOSE",
    "output_to_operand_aliasing": (),
}
