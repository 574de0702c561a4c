"""A CPU's stand-in for CUDA graphs: it records operators, and replays them on the same tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.has_just_run = [], True

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError(f"{operator} would wait for the device")
        result = operator(*arguments, **(keywords or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, arguments, keywords or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        if self.has_just_run:  # unlike a GPU's capture, the recording ran the work
            self.has_just_run = False
            return
        for operator, arguments, keywords, result in self.calls:
            again = operator(*arguments, **keywords)
            for place, values in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if place is not None and place.data_ptr() != values.data_ptr():
                    place.data.copy_(values)


class TapeRecorder:
    """As `CudaRecorder`. It counts the replays of all its instances."""

    replays = 0

    def warm_up(self, work):
        return work()

    def capture(self, work):
        with Tape() as tape:
            result = work()

        def replay():
            TapeRecorder.replays += 1
            tape.replay()

        return replay, result

    def start_over(self):
        pass
