"""Records the operators that PyTorch runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from abyssal._torch import backend

aten = torch.ops.aten
# Their numbers say where a view starts, which compiles nothing.
VIEWS = {aten.slice.Tensor, aten.as_strided.default}
NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
ON_ASCENDS_HOST = {aten.scatter_reduce, aten.scatter_reduce_}
SHIFTS = {aten.__lshift__, aten.__rshift__, aten.bitwise_left_shift, aten.bitwise_right_shift}
# By the type of the first operand, what Ascend runs on its AI CPU.
ON_ASCENDS_AI_CPU = {
    aten.mul: {torch.int16},
    aten.mul_: {torch.int16},
    aten.cumsum: {torch.bool, torch.int32, torch.int64},
    aten.index_copy_: {torch.int8},
    aten.scatter_: {torch.int64},
}


def is_slow_on_a_card(operator, args):
    """Also what Gaudi runs on its host, but for `embedding_bag`, which a CPU does take."""
    name = operator.overloadpacket
    if name in SHIFTS or operator == aten.sort.stable:
        return True
    return name in ON_ASCENDS_AI_CPU and args[0].dtype in ON_ASCENDS_AI_CPU[name]


def described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, dict):
        return described(tuple(value.items()))
    return tuple(map(described, value)) if isinstance(value, list | tuple) else value


class Recorder(TorchDispatchMode):
    """Every operator with the shapes, types and plain values of its operands and results."""

    def __init__(self):
        super().__init__()
        self.seen = set()
        self.slow_on_a_card = set()
        self.multiply_adds = 0
        self.largest = 0  # The values of a new tensor.

    @property
    def reading_back(self):
        return {
            operator
            for operator in {each[0] for each in self.seen}
            if NEEDS_DATA & set(operator.tags) or operator.overloadpacket in ON_ASCENDS_HOST
        }

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        operands = args[0] if operator in VIEWS else (args, kwargs)
        self.seen.add((operator, described(operands), described(result)))
        if is_slow_on_a_card(operator, args):
            self.slow_on_a_card.add(operator)
        if isinstance(result, torch.Tensor) and operator._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.numel())
        if operator in (aten.bmm.default, aten.mm.default):
            self.multiply_adds += result.numel() * args[0].shape[-1]
        return result


def record_warm_up(monkeypatch):
    """Of the next model to be loaded."""
    recorder = Recorder()
    set_warming = backend.Backend.set_warming

    def record_while_warming(self, on):
        set_warming(self, on)
        recorder.__enter__() if on else recorder.__exit__(None, None, None)

    monkeypatch.setattr(backend.Backend, "set_warming", record_while_warming)
    return recorder


def bar_the_way_to_the_host(monkeypatch):
    """On a CPU these are no operators, so the recorder wouldn't see them."""

    def refuse(*_):
        raise AssertionError("a tensor was read back")

    for method in ("cpu", "numpy", "tolist", "__array__"):
        monkeypatch.setattr(torch.Tensor, method, refuse)
