"""What the driver needs beyond Numba's own language: raw memory, an atomic counter, and calls by address."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from ropewalk.engines.cpu import decode, formats, records, rows
from ropewalk.engines.cpu.lanes import F64, I8, I64, Lanes, Variable

_Typed = tuple[Any, Callable[..., Any]]


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """A Numba function of any number of scalars, whose code is `emit(target, *arguments)`."""

    def typing(_: Any, *arguments: Any) -> _Typed:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            scalars = [Lanes(builder, builder.extract_value(values[0], index)) for index in range(len(arguments))]
            returned = emit(formats.Target.of(context), *scalars)
            return context.get_dummy_value() if result is types.void else returned.value

        return result(types.StarArgTuple.from_types([types.unliteral(argument) for argument in arguments])), codegen

    return intrinsic(typing)


def _record_at(record: np.dtype[np.void]) -> Any:
    bytes_at = ir.ArrayType(I8, record.itemsize).as_pointer()
    return _primitive(from_dtype(record), lambda _, address: address.to("inttoptr", bytes_at))


def _read(wanted: Any, target: formats.Target, address: Lanes, kind: Lanes) -> Lanes:
    """The number of dtype `NUMBER_KINDS[kind]` at an address, as an int64 (integers only) or a float64 (floats)."""
    builder = address.builder
    result = Variable(Lanes(builder, wanted(0)))
    done = builder.append_basic_block()
    switch = builder.switch(kind.value, done)
    for index, dtype in enumerate(records.NUMBER_KINDS):
        if (dtype in formats.STORAGE) != (wanted is F64):
            continue
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(index, builder.block)
        if wanted is F64:
            result.set(formats.decode(target, dtype, address.load(formats.STORAGE[dtype])).as_float(F64))
        else:
            raw = address.load(ir.IntType(8 * np.dtype(dtype).itemsize))
            result.set(raw.to("zext" if dtype.startswith("u") else "sext", I64))
        builder.branch(done)
    builder.position_at_end(done)
    return result.get()


def _invoke(_: formats.Target, function: Lanes, *arguments: Lanes) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.element for argument in arguments])
    function.builder.call(function.to("inttoptr", signature.as_pointer()).value, [a.value for a in arguments])


call_at, job_at, tokens_at, pass_at = map(_record_at, (records.CALL, records.JOB, records.TOKENS, records.PASS))
word_at = _primitive(types.int64, lambda _, call, index: (call + index * 8).load(I64))
float_at = _primitive(types.float64, lambda _, call, index: (call + index * 8).load(F64))
read_integer = _primitive(types.int64, lambda *arguments: _read(I64, *arguments))
read_float = _primitive(types.float64, lambda *arguments: _read(F64, *arguments))
write = _primitive(types.void, lambda _, address, value: address.store(value))
invoke = _primitive(types.void, _invoke)
take_ticket = _primitive(types.int64, lambda _, address: address.increment())
stack = _primitive(types.int64, lambda _, size: size.allocate())


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def emit(_: Any, recipe: Any, arguments: Any) -> _Typed:
    """The body of a kernel from `rows` or `decode`. `recipe` is a JSON constant, for Numba's cache to key on."""
    name, options, _ = json.loads(recipe.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalars = [Lanes(builder, builder.extract_value(values[1], index)) for index in range(len(arguments))]
        if name == "fill":
            rows.fill_table(formats.Target.of(context), *options, *scalars)
        elif name == "decode":
            decode.attend(formats.Target.of(context), records.DecodeVariant(*options), *scalars)
        else:
            rows.rotate_heads(formats.Target.of(context), records.RowVariant(*options), *scalars)
        return context.get_dummy_value()

    return types.void(recipe, arguments), codegen
