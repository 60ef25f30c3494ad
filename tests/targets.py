"""Ways to run one op, or one recording, on a target."""

import torch

from hf_cb.backends.base import Target
from hf_cb.backends.cpu.target import CpuTarget
from hf_cb.backends.cuda.target import CudaTarget
from hf_cb.backends.switches import ON_BY_DEFAULT
from hf_cb.cache.pools import HeadForm, Layer, LayerForm, Pools
from hf_cb.model.host import unwrap
from hf_cb.model.record import record_of
from hf_cb.ops.attention import Attention
from hf_cb.ops.experts import ExpertProduct
from hf_cb.ops.linear import Linear
from hf_cb.ops.pack import Pack
from hf_cb.ops.quantised import QuantisedLinear
from hf_cb.replay.lowering import lower


def started(name="cpu", device="cpu"):
    kind = {"portable": Target, "cpu": CpuTarget, "cuda": CudaTarget}[name]
    target = kind(torch.empty(0, device=device).device)
    target.start(frozenset(ON_BY_DEFAULT))
    return target


def attend(target, call, keys, values, block_table):
    pools = Pools()
    form = LayerForm(*(HeadForm(len(t), t.shape[2], t.dtype, t.device) for t in (keys, values)))
    pools.layers[0] = Layer(block_table.window, block_table.pool, keys, values, form)
    pack = Pack(lambda _: block_table, pools, target.apply, [])
    op = Attention(0, block_table.window, call.scale, call.softcap)
    return pack.apply(op, *call[:3], call.sinks, call.bias)


def multiply(x, weight, bias):
    result = started().apply(Linear(), None, x.flatten(0, -2), weight, bias)
    return result.unflatten(0, x.shape[:-1])


def multiply_quantised(x, integers, bias, scaling):
    return started().apply(QuantisedLinear(), None, x, integers, bias, *scaling)


def multiply_experts(*tensors):
    return started().apply(ExpertProduct(), None, *tensors)


def lowered_for_cpu(recording):
    return lower(recording, started())


def linked(lowered, held, kept=None):
    target = started()
    target.kept["copies"] = {} if kept is None else kept
    return target.link(lowered, held)


def recordings(model):
    """Each is lowered, or else the reason why there is none."""
    return [kept.lowered for kept in record_of(unwrap(model)).recordings.values()]
