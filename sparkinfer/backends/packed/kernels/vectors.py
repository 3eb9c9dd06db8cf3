"""Lets a kernel spell out its work on vectors, where the compiler would not find it in plain loops.

A function under `@unrolled` runs once, while its caller is compiled. Its Python loops unroll, and each operation on
a `Vector` or a `Pointer` becomes one LLVM instruction. LLVM fits those to the processor's own registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
"""Sums may be reordered. Infinities and NaN keep their meaning."""
LANES = 16
"""The floats in a vector, and in a line of the processor's cache."""
ROUNDER = 1.5 * 2**23
"""A float32 of this size holds whole numbers only, in its low bits: adding it rounds, and converts."""

_FLOAT, _BYTE, _SHORT, _INT, _LONG = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
_FUSABLE = ("contract",)


@dataclass(frozen=True)
class Vector:
    """Of float32. The other operand may also be one number for all the lanes, or a list with one for each."""

    code: ir.IRBuilder
    value: ir.Value

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    def like(self, other: Any) -> "Vector":
        if isinstance(other, Vector):
            return other
        if isinstance(other, ir.Value):
            single = self.code.insert_element(ir.Constant(self.value.type, None), other, _INT(0))
            return Vector(self.code, single).picked([0] * self.lanes)
        numbers = other if isinstance(other, list) else [other] * self.lanes
        return Vector(self.code, ir.Constant(self.value.type, [float(number) for number in numbers]))

    def __add__(self, other: Any) -> "Vector":
        return Vector(self.code, self.code.fadd(self.value, self.like(other).value, flags=_FUSABLE))

    def __sub__(self, other: Any) -> "Vector":
        return Vector(self.code, self.code.fsub(self.value, self.like(other).value, flags=_FUSABLE))

    def __mul__(self, other: Any) -> "Vector":
        return Vector(self.code, self.code.fmul(self.value, self.like(other).value, flags=_FUSABLE))

    def __truediv__(self, other: Any) -> "Vector":
        return Vector(self.code, self.code.fdiv(self.value, self.like(other).value))

    def where(self, comparison: str, bound: Any, then: Any, otherwise: Any) -> "Vector":
        """A lane of NaN compares as false."""
        holds = self.code.fcmp_ordered(comparison, self.value, self.like(bound).value)
        return Vector(self.code, self.code.select(holds, self.like(then).value, self.like(otherwise).value))

    def larger(self, other: Any) -> "Vector":
        return self.where(">", other, self, other)

    def picked(self, lanes: Sequence[int], second: "Vector | None" = None) -> "Vector":
        """The numbers of `second`'s lanes follow those of this vector's."""
        order = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
        return Vector(self.code, self.code.shuffle_vector(self.value, (second or self).value, order))

    def swapped(self, distance: int) -> "Vector":
        return self.picked([lane ^ distance for lane in range(self.lanes)])

    def across(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """All the lanes combined, in each lane."""
        result = self
        for level in range(self.lanes.bit_length() - 1):
            result = combine(result, result.swapped(1 << level))
        return result

    def exp(self) -> "Vector":
        """For lanes up to 0, within 3e-7. Below -40 it is 0, so that no product with it is denormal, and slow."""
        rounded = self * 1.442695041 + ROUNDER
        rest = self - (rounded - ROUNDER) * 0.6931471806
        series = rest * (1 / 720) + 1 / 120
        for coefficient in (1 / 24, 1 / 6, 1 / 2, 1, 1):
            series = series * rest + coefficient
        integers = ir.VectorType(_INT, self.lanes)
        exponent = self.code.add(self.code.bitcast(rounded.value, integers), integers([127] * self.lanes))
        power_of_two = self.code.bitcast(self.code.shl(exponent, integers([23] * self.lanes)), self.value.type)
        return self.where("<", -40, 0, series * Vector(self.code, power_of_two))


def totals(vectors: list[Vector]) -> Vector:
    """A lane for each vector, with the sum of its lanes. It takes far fewer steps than a sum for each."""
    count = len(vectors)
    while len(vectors) > 1:
        lanes, pairs = 2 * vectors[0].lanes, list(zip(vectors[::2], vectors[1::2], strict=True))
        if lanes * len(pairs) > count:
            vectors = [a.picked(range(0, lanes, 2), b) + a.picked(range(1, lanes, 2), b) for a, b in pairs]
        else:
            vectors = [a.picked(range(lanes), b) for a, b in pairs]
    return vectors[0]


@dataclass(frozen=True)
class Pointer:
    """Into an array. Nothing checks its bounds. An array of int16 is read as bfloat16."""

    code: ir.IRBuilder
    address: ir.Value
    element: ir.Type

    def __add__(self, offset: Any) -> "Pointer":
        offset = _LONG(offset) if isinstance(offset, int) else offset
        return Pointer(self.code, self.code.gep(self.address, [offset]), self.element)

    def __getitem__(self, offset: int) -> ir.Value:
        return self.code.load((self + offset).address)

    def load(self, lanes: int = LANES) -> Vector:
        value = self.code.load(self._to_vector(lanes), align=1)
        if self.element == _SHORT:
            integers = ir.VectorType(_INT, lanes)
            bits = self.code.shl(self.code.zext(value, integers), integers([16] * lanes))
            value = self.code.bitcast(bits, ir.VectorType(_FLOAT, lanes))
        return Vector(self.code, value)

    def store(self, vector: Vector) -> None:
        """An array of bytes takes each lane's lowest byte: see `ROUNDER`."""
        value = vector.value
        if self.element == _BYTE:
            bits = self.code.bitcast(value, ir.VectorType(_INT, vector.lanes))
            value = self.code.trunc(bits, ir.VectorType(_BYTE, vector.lanes))
        self.code.store(value, self._to_vector(vector.lanes), align=1)

    def prefetch(self, count: int) -> None:
        """Asks for so many elements from memory, without waiting for them."""
        signature = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(self.code.module, signature, "llvm.prefetch")
        for offset in range(0, count, LANES * (2 if self.element == _SHORT else 1)):
            line = self.code.bitcast((self + offset).address, _BYTE.as_pointer())
            self.code.call(function, [line, _INT(0), _INT(2), _INT(1)])  # To read, into the second level, as data.

    def _to_vector(self, lanes: int) -> ir.Value:
        return self.code.bitcast(self.address, ir.VectorType(self.element, lanes).as_pointer())


def unrolled(write: Callable[..., None]) -> Any:
    """`write` takes a `Pointer` for each `at(...)` that its caller passes, and an LLVM value for each number."""

    def generate(context: Any, code: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> Any:
        pairs = zip(signature.args[0], cgutils.unpack_tuple(code, arguments[0]), strict=True)
        write(*(
            Pointer(code, value, context.get_data_type(kind.dtype)) if isinstance(kind, types.CPointer) else value
            for kind, value in pairs
        ))  # fmt: skip
        return context.get_dummy_value()

    def typed(typing: Any, *kinds: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(typed)


@intrinsic
def at(typing: Any, array: Any, *indices: Any) -> Any:
    """Where `array[*indices]` starts. Unlike a slice, it costs no counting of references."""

    def generate(context: Any, code: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> Any:
        given = zip(cgutils.unpack_tuple(code, arguments[1]), signature.args[1], strict=True)
        places = [context.cast(code, value, kind, types.intp) for value, kind in given]
        places += [_LONG(0)] * (array.ndim - len(places))
        return cgutils.get_item_pointer(
            context, code, array, context.make_array(array)(context, code, arguments[0]), places
        )

    return types.CPointer(array.dtype)(array, types.StarArgTuple.from_types(indices)), generate
