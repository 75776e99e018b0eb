"""The loop over tokens, which Numba compiles once for all dtypes. Each thread of a call runs it."""

import math

from ropewalk.engines.cpu.intrinsics import (
    call_at,
    float_at,
    invoke,
    job_at,
    pass_at,
    read_float,
    read_integer,
    stack,
    take_ticket,
    tokens_at,
    word_at,
    write,
)
from ropewalk.engines.cpu.records import JOB, PASS, TOKENS

_JOB, _TOKENS, _PASS = JOB.itemsize, TOKENS.itemsize, PASS.itemsize


def drive(address: int) -> None:
    """Draw parts of the call at `address` from a shared counter until none is left.

    A part is a range of tokens. The cos and sin of each tile of them go in one table on the stack, for all arrays.
    """
    call = call_at(address)
    job = job_at(call.job)
    positions = tokens_at(call.job + _JOB)
    which = tokens_at(call.job + _JOB + _TOKENS)
    slots = tokens_at(call.job + _JOB + 2 * _TOKENS)
    q_scale = tokens_at(call.job + _JOB + 3 * _TOKENS)
    table = stack(job.tile * job.table_row)
    where = stack(8 * job.axes)

    # Every thread checks every index, so that none writes anything if one is out of range.
    row = 0
    while which.array and row < (job.batch if which.batch else 1):
        s = 0
        while s < (job.seq if which.seq else 1):
            rope = read_integer(word_at(address, which.array) + row * which.batch + s * which.seq, which.kind)
            if rope < 0 or rope >= job.ropes:
                call.failed = 1
                return
            s += 1
        row += 1

    # Plain `while` loops: Numba takes several times longer to compile `range`.
    token = end = 0
    while True:
        if token == end:
            part = take_ticket(address)  # on x86 also the fence that streaming stores need
            if part >= call.parts:
                return
            token = part * job.batch * job.seq // call.parts
            end = (part + 1) * job.batch * job.seq // call.parts
            continue
        row = token // job.seq
        first = token - row * job.seq
        count = job.tile if job.tile < end - token else end - token
        count = count if count < job.seq - first else job.seq - first
        token += count

        filled = index = 0
        while index < job.passes:
            work_address = call.job + _JOB + 4 * _TOKENS + index * _PASS
            work = pass_at(work_address)
            index += 1

            s = first
            while work.pairs and work.fill != filled and s < first + count:
                axis = 0
                while axis < job.axes:
                    at = word_at(address, positions.array) + axis * positions.axis
                    at += row * positions.batch + s * positions.seq
                    if job.float_positions:
                        write(where + 8 * axis, read_float(at, positions.kind) + job.step * s)
                    else:
                        write(where + 8 * axis, read_integer(at, positions.kind) + job.step * s + call.offset)
                    axis += 1
                rope = read_integer(word_at(address, which.array) + row * which.batch + s * which.seq, which.kind)
                plan = call.plan + rope * (2 * job.axes * job.pairs + 1) * 8
                invoke(work.fill, table + (s - first) * job.table_row, plan, where, job.axes, job.pairs)
                s += 1
            filled = work.fill

            source = word_at(address, work.source)
            target = word_at(address, work.target)
            gain = float_at(address, work.gain) if work.gain else 1.0
            head = 0
            while work.by_head and head < work.heads:
                from_ = source + row * work.source_batch + first * work.source_seq + head * work.source_head
                to = target + row * work.target_batch + first * work.target_seq + head * work.target_head
                invoke(
                    work.rows, address, work_address, from_, work.source_seq, to, work.target_seq,
                    table, job.table_row, count, gain,
                )  # fmt: skip
                head += 1

            s = first - 1
            while not work.by_head and s + 1 < first + count:
                s += 1
                from_ = source + row * work.source_batch + s * work.source_seq
                to = target + row * work.target_batch + s * work.target_seq
                if work.page_size:
                    slot = read_integer(word_at(address, slots.array) + row * slots.batch + s * slots.seq, slots.kind)
                    if slot < 0 or slot >= job.capacity:
                        continue
                    page = slot // work.page_size
                    to = target + page * work.target_batch + (slot - page * work.page_size) * work.target_seq
                    from_ = to if work.gathers else from_
                factor = gain
                if work.token_scaled:
                    at = word_at(address, q_scale.array) + row * q_scale.batch + s * q_scale.seq
                    factor = read_float(at, q_scale.kind)
                    factor = gain * factor if factor == factor else math.nan  # a NaN without a payload
                invoke(
                    work.rows, address, work_address, from_, work.source_head, to, work.target_head,
                    table + (s - first) * job.table_row, 0, work.heads, factor,
                )  # fmt: skip
