"""CUDA C for a program: one case per distinct step, run in an order given at launch.

Up to SIDE pixels a side, a pair stays in registers, one row or column to a thread. A window is
then summed along the thread's line, transposed through shared memory, and summed again, so every
index is a constant whatever the stride or padding. Rows and columns swap roles at each step.
Larger maps live in global memory, one pair to a block.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nnkernels.arrays import Array
from nnkernels.engine.program import Axis, Form, Program, Step
from nnkernels.engine.sums import window_sums
from nnkernels.engine.tables import SCALARS, offsets

SIDE = 64
THREADS = 384
SHARED_BYTES = 48 * 1024  # What every card gives a block without being asked.

HEADER = """
struct alignas(16) quad { real v[4]; };
__device__ __forceinline__ real inverse_root(real x) {
#if defined(__CUDACC__) && BITS == 32
    float r; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r;
#else
    return rsqrt(x);
#endif
}
__device__ __forceinline__ quad times(const quad p, const quad q) {
    return {{p.v[0] * q.v[0], p.v[1] * q.v[1], p.v[2] * q.v[2], p.v[3] * q.v[3]}};
}
template <class T> __device__ __forceinline__ real products(const T *x, const T *y, int pixel) {
    double total = 0;  // Many channels would lose digits in a float.
    real part = 0;
#pragma unroll 4
    for (int c = 0; c < CHANNELS; c++) {
        part += x[c * PIXELS + pixel] * y[c * PIXELS + pixel];
        if (c % 32 == 31) total += part, part = 0;
    }
    return (CHANNELS < 32 ? part : real(total + part)) * real(1.0 / CHANNELS);
}
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
gram(const real *__restrict__ xs, const real *__restrict__ ys, int n, int m, int lower,
     const int *__restrict__ order, int steps, real *scratch, real *__restrict__ out)
"""

IN_REGISTERS = """{
    __shared__ real buffer[SIDE * PITCH];
    const int blocks = (m + COLUMNS - 1) / COLUMNS;
    const int top = blockIdx.x / blocks * ROWS, left = blockIdx.x % blocks * COLUMNS;
    if (lower && left >= top + ROWS) return;
    const int pair = threadIdx.x / SIDE, t = threadIdx.x % SIDE;
    const int i = top + pair / COLUMNS, j = left + pair % COLUMNS;
    const real *x = xs + min(i, n - 1) * LENGTH, *y = ys + min(j, m - 1) * LENGTH;
    real *mine = buffer + threadIdx.x, *theirs = buffer + t * PITCH + pair * SIDE;
    real maps[SLOTS][SIDE] = {};
#pragma unroll
    for (int r = 0; r < HEIGHT; r++) maps[0][r] = products(x, y, r * WIDTH + min(t, WIDTH - 1));
#pragma unroll 1
    for (int s = 0; s < steps; s++) {
        const quad *p = (const quad *)(x + order[2 * s + 1]);
        const quad *q = (const quad *)(y + order[2 * s + 1]);
        const quad scalars = times(*p, *q);
        switch (order[2 * s]) { @CASES }
    }
    if (t == 0 && i < n && j < m) out[(long long)i * m + j] = maps[RESULT][0];
}
"""

IN_MEMORY = """{
    real *maps = scratch + blockIdx.x * (SLOTS + 1) * AREA, *sums = maps + SLOTS * AREA;
    for (long long pair = blockIdx.x; pair < (long long)n * m; pair += gridDim.x) {
        if (lower && pair % m > pair / m) continue;
        const real *x = xs + pair / m * LENGTH, *y = ys + pair % m * LENGTH;
        for (int k = threadIdx.x; k < PIXELS; k += THREADS) maps[k] = products(x, y, k);
        __syncthreads();
        for (int s = 0; s < steps; s++) {
            const real *p = x + order[2 * s + 1], *q = y + order[2 * s + 1];
            const quad scalars = {{p[0] * q[0], p[1] * q[1], p[2] * q[2], p[3] * q[3]}};
            switch (order[2 * s]) { @CASES }
            __syncthreads();
        }
        if (threadIdx.x == 0) out[pair] = maps[RESULT * AREA];
    }
}
"""


class Source(NamedTuple):
    """A kernel and what it takes to launch it."""

    text: str
    order: Array  # For each step, its case and where its part of a table starts.
    layout: Array  # The kernel's table is the common one indexed by this.
    threads: int
    tile: tuple[int, int]  # The pairs of one block.
    scratch: int  # Numbers of global memory that one block needs.


class Symbol:
    """A C expression. Arithmetic on it appends statements to a `Code`."""

    def __init__(self, code: "Code", text: str) -> None:
        self.code, self.text = code, text

    def __add__(self, other: "Symbol | float") -> "Symbol":
        return self.code.let("{} + {}", self, other)

    def __sub__(self, other: "Symbol | float") -> "Symbol":
        return self.code.let("{} - {}", self, other)

    def __rsub__(self, other: float) -> "Symbol":
        return self.code.let("{} - {}", other, self)

    def __mul__(self, other: "Symbol | float") -> "Symbol":
        return self.code.let("{} * {}", self, other)

    def __abs__(self) -> "Symbol":
        return self.code.let("fabs({})", self)

    __radd__, __rmul__ = __add__, __mul__


class Code:
    """The statements of one case, and the `ops` that activations use."""

    def __init__(self, bits: int) -> None:
        self.bits, self.tiny = bits, 1e-37 if bits == 32 else 1e-300
        self.lines: list[str] = []

    def write(self, template: str, *values: Any) -> None:
        texts = (v.text if isinstance(v, Symbol) else f"real({v or 0.0!r})" for v in values)
        self.lines.append(template.format(*texts) if values else template)

    def let(self, template: str, *values: Any) -> Symbol:
        name = f"v{len(self.lines)}"
        self.write(f"const real {name} = {template};", *values)
        return Symbol(self, name)

    def maximum(self, a: Symbol, b: Symbol | float) -> Symbol:
        return self.let("fmax({}, {})", a, b)

    def rsqrt(self, x: Symbol) -> Symbol:
        return self.let("inverse_root({})", x)

    def finish(self, form: Form, total: Any, products: list[Symbol], skip: Any) -> Symbol:
        """One pixel of a step's result, from its window sum."""
        gain, bias, share, keep = (Symbol(self, f"scalars.v[{i}]") for i in range(SCALARS))
        cov = gain * total + bias
        if form.activation:
            cov = form.activation.fast_moment(self, cov, *products)
        return cov * share + skip * keep if form.adds else cov


def generate(program: Program, bits: int) -> Source:
    """The kernel for a program. Its text depends on neither the variances nor the depth."""
    height, width, channels = program.shape
    side = max(height, width, *(n for step in program.steps for n in step.form.shape))
    slots, starts = program.slots(), offsets(program)
    sizes: dict[str, Any] = {"BITS": bits, "CHANNELS": channels, "PIXELS": height * width}
    sizes |= {"SLOTS": max(slots) + 1, "RESULT": slots[-1]}

    parts, cases = [np.resize(np.arange(starts[0]), -(-starts[0] // 4) * 4)], []
    holds_rows = [False]  # For each map, whether a thread holds a row of it or a column.
    for i, step in enumerate(program.steps):
        code, part = Code(bits), np.arange(starts[i], starts[i + 1])
        places = slots[step.source], slots[step.skip], slots[i + 1]
        if side <= SIDE:
            holds_rows.append(_in_registers(code, step, places, holds_rows))
            part = _in_quads(part, step.form, holds_rows[-1])
        else:
            _in_memory(code, step.form, places)
        parts.append(part)
        cases.append("\n".join(code.lines))

    if side <= SIDE:
        pairs = min(THREADS, SHARED_BYTES * 8 // (bits * side) // 32 * 32 - 32) // side
        tile = math.isqrt(pairs), pairs // math.isqrt(pairs)
        threads, scratch, body = tile[0] * tile[1] * side, 0, IN_REGISTERS
        padded = -(-threads // 32) * 32  # A pitch of 1 modulo 32 avoids bank conflicts.
        registers = (max(slots) + 1) * side * bits // 32 + 48
        sizes |= {"HEIGHT": height, "WIDTH": width, "SIDE": side, "PITCH": padded + 1}
        sizes |= {"ROWS": tile[0], "COLUMNS": tile[1]}
        sizes["BLOCKS"] = 2 if 2 * padded * registers <= 2**16 else 1
    else:
        halfway = (step.form.down.outputs * step.form.across.inputs for step in program.steps)
        area = max(*program.sizes, *halfway)
        tile, threads, scratch, body = (1, 1), THREADS, (max(slots) + 2) * area, IN_MEMORY
        sizes |= {"AREA": f"{area}LL", "BLOCKS": 1}
    sizes["THREADS"] = threads

    distinct = list(dict.fromkeys(cases))
    ends = np.cumsum([len(part) for part in parts])
    order = [(distinct.index(case), end) for case, end in zip(cases, ends, strict=False)]
    switch = "".join(f"\ncase {k}: {{\n{case}\n}} break;" for k, case in enumerate(distinct))
    text = "".join(f"#define {name} {value}\n" for name, value in sizes.items())
    text += f"#define LENGTH (long long)order[2 * steps]\ntypedef {_REAL[bits]} real;"
    text += HEADER + body.replace("@CASES", switch)
    table = np.append(np.ravel(order), ends[-1]).astype(np.int32)
    return Source(text, table, np.concatenate(parts), threads, tile, scratch)


_REAL = {32: "float", 64: "double"}


def _in_registers(code: Code, step: Step, places: tuple[int, ...], holds_rows: list[bool]) -> bool:
    """Writes a step's case. Returns whether a thread then holds a row of the result."""
    form, rows = step.form, holds_rows[step.source]
    source, skip, target = places
    along, other = (form.across, form.down) if rows else (form.down, form.across)
    line = _slide([code.let(f"maps[{source}][{i}]") for i in range(along.inputs)], along)
    if not other.trivial:
        line = _slide(_transpose(code, line, other.inputs), other)
        rows, along, other = not rows, other, along

    skipped: list[Any] = [None] * along.outputs
    if form.adds and holds_rows[step.skip] == rows:
        skipped = [Symbol(code, f"maps[{skip}][{i}]") for i in range(along.outputs)]
    elif form.adds:
        held = [Symbol(code, f"maps[{skip}][{i}]") for i in range(other.outputs)]
        skipped = _transpose(code, held, along.outputs)

    quads = -(-along.outputs // 4)
    code.write(f"const int k = 1 + min(t, {other.outputs - 1});")
    for i, total in enumerate(line):
        names = [f"a{plane}_{i // 4}" for plane in range(form.planes)]
        for plane, name in enumerate(names if i % 4 == 0 else []):
            index = f"k + {(plane * quads + i // 4) * other.outputs}"
            code.write(f"const quad {name} = times(p[{index}], q[{index}]);")
        products = [Symbol(code, f"{name}.v[{i % 4}]") for name in names]
        code.write(f"maps[{target}][{i}] = {{}};", code.finish(form, total, products, skipped[i]))
    return rows


def _slide(line: list[Any], axis: Axis) -> list[Any]:
    def item(position: int) -> Any:
        i = position - axis.before
        return line[i % axis.inputs] if axis.circular or 0 <= i < axis.inputs else None

    return window_sums(item, axis.size, axis.stride, axis.outputs)


def _transpose(code: Code, line: list[Any], threads: int) -> list[Symbol]:
    code.write("__syncthreads();")
    for i, value in enumerate(line):
        code.write(f"mine[{i} * PITCH] = {{}};", value)
    code.write("__syncthreads();")
    return [code.let(f"theirs[{i}]") for i in range(threads)]


def _in_quads(part: Array, form: Form, rows: bool) -> Array:
    """Reorders a step's planes so that each thread reads 4 pixels at once, beside its neighbour."""
    planes = part[SCALARS:].reshape(form.planes, *form.shape)
    planes = planes if rows else planes.swapaxes(1, 2)
    _, threads, length = planes.shape
    quads = np.arange(-(-length // 4) * 4).clip(max=length - 1).reshape(-1, 1, 4)
    return np.append(part[:SCALARS], planes[:, np.arange(threads)[:, None], quads])


def _in_memory(code: Code, form: Form, places: tuple[int, ...]) -> None:
    source, skip, target = (f"(maps + {slot} * AREA)" for slot in places)
    down, across = form.down, form.across
    area = down.outputs * across.outputs

    def loop(count: int, axis: Axis, output: str, item: str) -> None:
        wrap = f"i = (i % {axis.inputs} + {axis.inputs}) % {axis.inputs};" if axis.circular else ""
        code.write(f"""for (int k = threadIdx.x; k < {count}; k += THREADS) {{
            {"double" if axis.size > 32 else "real"} total = 0;
            for (int tap = 0; tap < {axis.size}; tap++) {{
                int i = {output} * {axis.stride} + tap - {axis.before}; {wrap}
                if (i >= 0 && i < {axis.inputs}) total += {item};
            }}""")

    width = across.inputs
    loop(down.outputs * width, down, f"k / {width}", f"{source}[i * {width} + k % {width}]")
    code.write("sums[k] = total; }\n__syncthreads();")
    loop(area, across, f"k % {across.outputs}", f"sums[k / {across.outputs} * {width} + i]")
    entries = (f"[k + {SCALARS + plane * area}]" for plane in range(form.planes))
    products = [code.let(f"p{entry} * q{entry}") for entry in entries]
    value = code.finish(form, code.let("total"), products, Symbol(code, f"{skip}[k]"))
    code.write(f"{target}[k] = {{}}; }}}}", value)
