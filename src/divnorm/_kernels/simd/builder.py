"""The statements of a kernel: loops, conditions, variables and memory."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

from divnorm._kernels.simd.machine import lanes_of
from divnorm._kernels.simd.value import Value, call, type_name

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_ELEMENTS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType(), torch.int64: _I64}


class Builder:
    """Writes one kernel, whose vectors hold `lanes` numbers of one floating-point type."""

    worker: Value
    """Which of the `shares` equal parts of the work this thread has taken."""
    workers: Value

    def __init__(self, code: Any, dtype: torch.dtype) -> None:
        self.code, self.lanes = code, lanes_of(dtype)
        self.zero = Value(code, ir.Constant(ir.VectorType(_ELEMENTS[dtype], self.lanes), 0.0))

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self.code, _I64(number))

    def pointer(self, address: Any, dtype: torch.dtype) -> Pointer:
        return Pointer(self, self.code.inttoptr(address, _ELEMENTS[dtype].as_pointer()))

    def broadcast(self, scalar: Value) -> Value:
        """A vector with `scalar` in every lane."""
        blank = ir.Constant(ir.VectorType(scalar.ir.type, self.lanes), ir.Undefined)
        first = self.code.insert_element(blank, scalar.ir, _I32(0))
        return Value(self.code, self.code.shuffle_vector(first, blank, ir.VectorType(_I32, self.lanes)(None)))

    def first_lanes(self, count: Value | int) -> Value:
        """True in the first `count` lanes."""
        numbers = Value(self.code, ir.Constant(ir.VectorType(_I32, self.lanes), list(range(self.lanes))))
        return numbers < self.broadcast(self.index(count).convert("trunc", _I32))

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop that runs in the kernel. Python sees one turn, which must not be left by `break`."""
        first, limit, stride = (self.index(bound).ir for bound in (start, stop, step))
        code, before = self.code, self.code.block
        test, body, after = (code.append_basic_block(name) for name in ("for.test", "for.body", "for.after"))
        code.branch(test)
        code.position_at_end(test)
        counter = code.phi(_I64)
        counter.add_incoming(first, before)
        code.cbranch(code.icmp_signed("<", counter, limit), body, after)
        code.position_at_end(body)
        yield Value(code, counter)
        counter.add_incoming(code.add(counter, stride, flags=["nsw"]), code.block)
        code.branch(test)
        code.position_at_end(after)

    def worker_range(self, items: Value) -> Iterator[Value]:
        """A loop over this thread's share of `items`."""
        return self.range(items * self.worker // self.workers, items * (self.worker + 1) // self.workers)

    my_part = worker_range  # SHIM
    share = property(lambda self: self.worker)  # SHIM

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.code.if_then(condition.ir)

    def variable(self, initial: Value) -> Variable:
        """A register that keeps its value from one turn of a loop to the next."""
        with self.code.goto_entry_block():
            variable = Variable(self.code, self.code.alloca(initial.ir.type))
        variable.value = initial
        return variable

    @contextmanager
    def denormals_flushed(self) -> Iterator[None]:
        """Treat denormals as zero. Every decaying state reaches them, and x86 is slow to compute them."""
        if platform.machine().lower() not in ("x86_64", "amd64"):
            yield
            return
        saved, changed = (self.variable(Value(self.code, _I32(0))).address for _ in range(2))
        call(self.code, "llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
        flush_to_zero, denormals_are_zero = 1 << 15, 1 << 6
        self.code.store(self.code.or_(self.code.load(saved), _I32(flush_to_zero | denormals_are_zero)), changed)
        call(self.code, "llvm.x86.sse.ldmxcsr", ir.VoidType(), changed)
        yield
        call(self.code, "llvm.x86.sse.ldmxcsr", ir.VoidType(), saved)


@dataclass
class Variable:
    code: Any
    address: Any

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.load(self.address))

    @value.setter
    def value(self, new: Value) -> None:
        self.code.store(new.ir, self.address)

    def add_product(self, x: Value, y: Value) -> None:
        self.value = x.intrinsic("fmuladd", y, self.value)


@dataclass
class Pointer:
    """A place in a contiguous tensor. Indexing moves one number; `load` and `store` move a vector."""

    k: Builder
    address: Any

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(self.k, self.k.code.gep(self.address, [self.k.index(offset).ir]))

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(self.k.code, self.k.code.load((self + offset).address))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.k.code.store(value.ir, (self + offset).address)

    def load(self, mask: Value | None = None) -> Value:
        """The vector here. Lanes outside `mask` are zero, and their memory is not touched."""
        code, (kind, address) = self.k.code, self._vector()
        if mask is None:
            return Value(code, code.load(address, align=4))
        name = f"llvm.masked.load.{type_name(kind)}.p0"
        return Value(code, call(code, name, kind, address, _I32(4), mask.ir, kind(None)))

    def store(self, value: Value, mask: Value | None = None) -> None:
        code, (kind, address) = self.k.code, self._vector()
        if mask is None:
            code.store(value.ir, address, align=4)
        else:
            name = f"llvm.masked.store.{type_name(kind)}.p0"
            call(code, name, ir.VoidType(), value.ir, address, _I32(4), mask.ir)

    def add(self, value: Value, mask: Value | None = None) -> None:
        """Add to the vector here, in this memory's precision."""
        self.store(self.load(mask) + value.convert("fpext", self.address.type.pointee), mask)

    def prefetch(self) -> None:
        """Start to bring this place into the cache. Any address is safe."""
        address = self.k.code.bitcast(self.address, ir.IntType(8).as_pointer())
        call(self.k.code, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))

    def _vector(self) -> tuple[Any, Any]:
        kind = ir.VectorType(self.address.type.pointee, self.k.lanes)
        return kind, self.k.code.bitcast(self.address, kind.as_pointer())
