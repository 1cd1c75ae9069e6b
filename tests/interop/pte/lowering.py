"""Makes and runs ExecuTorch programs in this process, which spares each test a child's imports."""

import torch
from checking import Function
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn

from castiron._interop.pte import child
from castiron._interop.pte.contents import read_contents


def lower(model, args, path, *partitioners, **options):
    """By ExecuTorch's own recipe. Returns the first method's description."""
    model = model if isinstance(model, nn.Module) else Function(model)
    program = torch.export.export(model.eval(), args, **options)
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, partitioner=partitioners, compile_config=config)
    path.write_bytes(edge.to_executorch().buffer)
    return first_method(path)


def first_method(path):
    return read_contents(str(path)).methods[0]


def run(path, *calls, method="forward", with_castiron=False):
    """The results of each call, as a tuple."""
    (results,) = child.run(str(path), [child.Session(method, calls)], with_castiron)
    return list(map(tuple, results))
