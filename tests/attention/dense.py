"""Each method as one dense float64 softmax, written from its definition and sharing no code with the library.

A pair's part of a logit is the real part of `q conj(k) exp(i angle)`, so another distance is just another angle.
"""

import math

import torch

import ropewalk as rw


def logits_at(rope, q, k, angles, amplitude=1.0):
    """`[H, Q, K]` dot products of rotated heads `[H, n, D]`, each query turned further by `[Q, K, pairs]` angles."""
    inside = slice(rope.rotary_start, rope.rotary_start + rope.rotary_dim)

    def pairs(x):
        x = x[..., inside]
        return torch.complex(*(x.chunk(2, -1) if rope.pairing == "half" else (x[..., 0::2], x[..., 1::2])))

    turns = torch.polar(torch.ones_like(angles), -angles if rope.reverse else angles)
    rotated = torch.einsum("hqp,hkp,qkp->hqk", pairs(q), pairs(k).conj(), turns).real
    return q @ k.mT - q[..., inside] @ k[..., inside].mT + amplitude * rotated


def near_far(method, i, j, total=None, on_axis=None):
    """The distance at which i sees j, whether j is far behind or far ahead, and the sharpness.

    With position axes, i and j are how far the sequence has come, and `on_axis` is their places on one axis.
    """
    query, key = on_axis or (i, j)
    trained, block, window, sinks = method.trained_length, method.block, method.window, method.sinks
    if (total or i + 1) <= trained:
        return query - key, 0, 1.0
    start = trained + block * math.floor((i - trained) / block)
    sharpness = 1 + method.sharpening * math.log((total or start + block) / trained)
    room, behind, ahead = method.reach - window - block, start - window, start + block + window
    if j < behind and behind > sinks:
        if j < sinks:
            return (method.sink_distance if start >= method.sink_distance else query) - key, 0, sharpness
        return query - behind + min(room / behind, 1) * (behind - key), -1, sharpness
    if total and j >= ahead and ahead < total - sinks:
        if j >= total - sinks:
            place = total - 1 - method.sink_distance
            return (place if start + block <= place else i) - j, 0, sharpness
        return i - ahead + min(room / (total - ahead), 1) * (ahead - j), 1, sharpness
    return query - key, 0, sharpness


def step_end(position, trained):
    """The length whose factor the token at `position` runs under."""
    return next(end for step in range(99) if (end := int(trained * 2 ** (step / 8))) > position)


def attention(rope, q, k, v, method, scale=None, cap=None, sinks=None, visible=None, causal=True, positions=None):
    """One sequence: `[H, Q, D]` queries, the last of `[G, K, D]` keys. `visible` is `[Q, K]`."""
    q, k, v = (torch.as_tensor(x).double() for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), dim=0) for x in (k, v))
    count = k.shape[1]
    own, keys, frequencies = torch.arange(count - q.shape[1], count), torch.arange(count), torch.tensor(rope.inv_freq)
    true = (own[:, None] - keys).double()
    visible = (true >= 0) | (not causal) if visible is None else visible
    side, sharpness, amplitude = torch.zeros_like(true), torch.ones_like(true), 1.0
    if positions is not None:
        progress, turned = positions.amax(0).cummax(0).values.tolist(), []
        for axis in positions.tolist():
            rule = [[near_far(method, progress[i], progress[j], None, (axis[i], axis[j])) for j in keys] for i in own]
            distance, side, sharpness = torch.tensor(rule, dtype=torch.float64).unbind(-1)
            turned.append(distance - (torch.tensor(axis)[own, None] - torch.tensor(axis)))
        angles = torch.stack(turned, dim=-1)[..., list(rope.axis_of_pair or [0])] * frequencies
    elif isinstance(method, rw.NearFar):
        rule = [[near_far(method, i, j, None if causal else count) for j in range(count)] for i in own.tolist()]
        distance, side, sharpness = torch.tensor(rule, dtype=torch.float64).unbind(-1)
        angles = (distance - true)[..., None] * frequencies
    elif method is None:
        angles = 0 * true[..., None] * frequencies
    else:
        schemes = [method.at_length(step_end(i, method.original_length)) for i in own.tolist()]
        ropes = [rw.Rope(rope.rotary_dim, rope.base, scheme) for scheme in schemes]
        angles = true[..., None] * (torch.stack([torch.tensor(r.inv_freq) for r in ropes]) - frequencies)[:, None]
        amplitude = torch.tensor([r.amplitude**2 for r in ropes], dtype=torch.float64)[:, None]
    logits = logits_at(rope, q, k, angles, amplitude) * (scale or q.shape[-1] ** -0.5)
    logits = cap * torch.tanh(logits / cap) if cap else logits
    for far in (visible & (side == -1), visible & (side == 1)):
        lse = (sharpness * logits).masked_fill(~far, -1e300).logsumexp(-1, keepdim=True)
        logits = torch.where(
            far, sharpness * logits - (1 - 1 / sharpness) * (lse + getattr(method, "discount", 0)), logits
        )
    logits = logits.masked_fill(~visible, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.double()[:, None, None].expand(-1, len(own), 1)], dim=-1)
    return logits.softmax(-1)[..., :count] @ v
