"""Vector arithmetic for the CPU executor, written as Python and emitted as LLVM instructions.

A vector is a TILE x TILE block of the kernel matrix at one pixel: its lanes are pairs of images.
LLVM maps it to whatever registers the processor has. Numba's own loops cannot promise that
layout, nor full-width registers, nor a reciprocal root.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nnkernels.engine.sums import tree_sum

TILE = 4
LANES = TILE * TILE
UNROLL = 8  # Terms that a long sum adds before it goes round its loop.
_INDEX = ir.IntType(64)
_FUSE = ("contract",)  # Allows fused multiply-adds, and no other liberty.


class Index:
    """A run-time integer."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _apply(self, operation: str, other: "Index | int") -> "Index":
        return Index(self.builder, getattr(self.builder, operation)(self.value, _raw(other)))

    def __add__(self, other: "Index | int") -> "Index":
        return self._apply("add", other)

    def __mul__(self, other: int) -> "Index":
        return self._apply("mul", other)

    def __mod__(self, other: int) -> "Index":
        return (self._apply("srem", other) + other)._apply("urem", other)

    def if_below(self, bound: int, then: Any, otherwise: Any) -> Any:
        """The LLVM value `then` if 0 <= self < bound, else `otherwise`."""
        inside = self.builder.icmp_unsigned("<", self.value, _raw(bound))
        return self.builder.select(inside, then, otherwise)


def _raw(index: Index | int) -> Any:
    return index.value if isinstance(index, Index) else _INDEX(index)


class Vector:
    """The vectors of one or more pixels. Working on several hides each instruction's latency."""

    def __init__(self, code: "Code", parts: list[Any]) -> None:
        self.code, self.parts = code, parts

    def each(self, operation: Callable[..., Any], *others: "Vector | float") -> "Vector":
        """Applies an LLVM operation pixel by pixel. Constants and single pixels are repeated."""
        operands = [self.parts, *(self.code.vector(other).parts for other in others)]
        count = max(map(len, operands))
        columns = zip(*(parts * (count // len(parts)) for parts in operands), strict=True)
        return Vector(self.code, [operation(*column) for column in columns])

    def __add__(self, other: "Vector | float") -> "Vector":
        return self.each(functools.partial(self.code.builder.fadd, flags=_FUSE), other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self.each(functools.partial(self.code.builder.fsub, flags=_FUSE), other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self.each(functools.partial(self.code.builder.fmul, flags=_FUSE), other)

    def __rsub__(self, other: float) -> "Vector":
        return self.code.vector(other) - self

    def __abs__(self) -> "Vector":
        return self.each(functools.partial(self.code.call, "fabs"))

    __radd__, __rmul__ = __add__, __mul__


class Code:
    """Emits loops, memory accesses and the `ops` that activations use, at one precision."""

    def __init__(self, builder: Any, bits: int) -> None:
        self.builder, self.bits = builder, bits
        self.real = ir.FloatType() if bits == 32 else ir.DoubleType()
        self.type = ir.VectorType(self.real, LANES)
        self.tiny = 1e-37 if bits == 32 else 1e-300

    def vector(self, value: Vector | float) -> Vector:
        return value if isinstance(value, Vector) else Vector(self, [self.type([value] * LANES)])

    def join(self, vectors: list[Vector]) -> Vector:
        return Vector(self, [part for vector in vectors for part in vector.parts])

    def call(self, name: str, value: Any, flags: tuple[str, ...] = ()) -> Any:
        signature, name = (
            ir.FunctionType(self.type, [self.type]),
            f"llvm.{name}.v{LANES}f{self.bits}",
        )
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, [value], fastmath=flags)

    def maximum(self, a: Vector, b: Vector | float) -> Vector:
        select, compare = self.builder.select, self.builder.fcmp_ordered
        return a.each(lambda p, q: select(compare(">", p, q), p, q), b)

    def rsqrt(self, x: Vector) -> Vector:
        """1 / sqrt(x) for normal x > 0, to about the last bit, without the slow divider."""
        builder, fast = self.builder, ("fast",)
        if self.bits == 32:  # LLVM turns this into the processor's estimate and a Newton step.
            roots = x.each(lambda v: self.call("sqrt", v, fast))
            return self.vector(1.0).each(functools.partial(builder.fdiv, flags=fast), roots)
        # Halving the exponent gives r within 4%. Then 1 / sqrt(x) = r (1 - e)^-0.5, where
        # e = 1 - x r^2, and two rounds of that series leave 5e-16.
        words = ir.VectorType(_INDEX, LANES)

        def estimate(value: Any) -> Any:
            half = builder.lshr(builder.bitcast(value, words), words([1] * LANES))
            return builder.bitcast(
                builder.sub(words([0x5FE6EB50C7B537A9] * LANES), half), self.type
            )

        r = x.each(estimate)
        e = 1.0 - x * r * r
        r = r * e * ((e * 0.3125 + 0.375) * e + 0.5) + r
        e = 1.0 - x * r * r
        return r * e * (e * 0.375 + 0.5) + r

    def at(self, pointer: Any, index: Index | int, width: int = LANES) -> Any:
        """The address `index` items on, where an item is `width` numbers."""
        return self.builder.gep(pointer, [_raw(index * width)])

    def load(self, pointer: Any, index: Index | int) -> Vector:
        address = self.builder.bitcast(self.at(pointer, index), self.type.as_pointer())
        return Vector(self, [self.builder.load(address, align=self.bits // 8)])

    def store(self, pointer: Any, index: Index | int, vector: Vector) -> None:
        for k, part in enumerate(vector.parts):
            address = self.builder.bitcast(self.at(pointer, index + k), self.type.as_pointer())
            self.builder.store(part, address, align=self.bits // 8)

    def outer(self, x: Any, y: Any, index: Index | int) -> Vector:
        """One entry of the tables of TILE images x, times the same entry of TILE images y."""
        short, mask = ir.VectorType(self.real, TILE), ir.VectorType(ir.IntType(32), LANES)
        factors = []
        for table, side in ((x, 0), (y, 1)):
            address = self.builder.bitcast(self.at(table, index, TILE), short.as_pointer())
            values = self.builder.load(address, align=self.bits // 8)
            lanes = mask([divmod(lane, TILE)[side] for lane in range(LANES)])
            factors.append(Vector(self, [self.builder.shuffle_vector(values, values, lanes)]))
        return factors[0] * factors[1]

    @contextlib.contextmanager
    def loop(self, count: int, block: int = 1) -> Iterator[Index]:
        """Visits the start of each block. A ragged last block overlaps its neighbour."""
        with cgutils.for_range(self.builder, _INDEX(-(-count // block))) as loop:
            start = Index(self.builder, loop.index) * block
            if count % block:
                start.value = start.if_below(count - block, start.value, _INDEX(count - block))
            yield start

    def total(self, count: int, term: Callable[[Any], Vector]) -> Vector:
        """The sum of term(i) for i < count. A long sum accumulates in float64."""
        rounds = count // UNROLL if count > 4 * UNROLL else 0
        terms = [term(i) for i in range(rounds * UNROLL, count)]
        if rounds:
            builder, wide = self.builder, ir.VectorType(ir.DoubleType(), LANES)
            cell = cgutils.alloca_once_value(builder, wide([0.0] * LANES))
            with self.loop(rounds * UNROLL, UNROLL) as i:
                (part,) = tree_sum([term(i + k) for k in range(UNROLL)]).parts
                builder.store(builder.fadd(builder.load(cell), builder.fpext(part, wide)), cell)
            terms.append(Vector(self, [builder.fptrunc(builder.load(cell), self.type)]))
        return tree_sum(terms)
