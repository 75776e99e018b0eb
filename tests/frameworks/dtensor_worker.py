"""Run on two processes by test_distributed.py."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import ropewalk as rw

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
rope = rw.Rope(16, scaling=rw.YaRN(4, 64), axes=rw.mrope([4, 4]))
q, k = torch.randn(2, 7, 4, 16, requires_grad=True), torch.randn(2, 7, 2, 16)
positions = torch.randint(-(2**31), 2**31, (2, 2, 7))

for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
    like = Shard(placement.dim + 1) if placement in (Shard(0), Shard(1)) else Replicate()
    for plain, given in [
        ({"positions": positions},) * 2,
        ({"positions": positions[0, 0]},) * 2,
        ({"offset": 11},) * 2,
        ({"offset": torch.tensor([5, 2**31 - 1], dtype=torch.int32)},) * 2,
        ({"positions": positions}, {"positions": distribute_tensor(positions, mesh, [like])}),
    ]:
        expected = rope(q, k, layout="bshd", scale=(0.5, 2), **plain)
        (expected_grad,) = torch.autograd.grad(expected[0].sin().sum(), q)
        dq, dk = (
            distribute_tensor(q.detach(), mesh, [placement]).requires_grad_(),
            distribute_tensor(k, mesh, [placement]),
        )
        with CommDebugMode() as forward:
            found = rope(dq, dk, layout="bshd", scale=(0.5, 2), **given)
        with CommDebugMode() as backward:
            found[0].to_local().sin().sum().backward()
        # The seven tokens split unevenly, and torch 2.11 gathers such a gradient.
        gathers = placement == Shard(1) and torch.__version__ < "2.12"
        assert (forward.get_total_counts(), backward.get_total_counts()) == (0, gathers), (placement, list(given))
        assert found[0].placements == (placement,)
        assert_close([x.full_tensor() for x in (*found, dq.grad)], [*expected, expected_grad])
        assert_close(rope(dq, layout="bshd", scale=0.5, **given).full_tensor(), expected[0])

assert_close(rw.attention_inputs(rope, dq, dk, layout="bshd", q_scale=2.0)[1].full_tensor(), rope(k, layout="bshd"))
with pytest.raises(rw.RopeError, match="detach"):
    rope(dq, positions=torch.ones(7, requires_grad=True), layout="bshd")

halves = DTensor.from_local(k / 2, mesh, [Partial()])
assert_close(rope(halves, offset=3, layout="bshd").full_tensor(), rope(k, offset=3, layout="bshd"))

by_tokens = distribute_tensor(k[:, :6].clone(), mesh, [Shard(1)])
compiled = torch.compile(lambda x: rope(x, offset=3, layout="bshd"), fullgraph=True, backend="aot_eager")
assert_close(compiled(by_tokens).full_tensor(), rope(k[:, :6], offset=3, layout="bshd"))

flat = distribute_tensor(k.flatten(2), mesh, [Shard(2)])
assert_close(rope(flat, offset=3, layout="bsd").full_tensor(), rope(k, offset=3, layout="bshd").flatten(2))
with pytest.raises(rw.RopeError, match="inside its heads"):
    rope(distribute_tensor(k, mesh, [Shard(3)]), layout="bshd")

print(f"rank {dist.get_rank()} agrees")
dist.destroy_process_group()
