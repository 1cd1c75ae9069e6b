"""Operators on complex tensors that their real converters can do: part by part, or in products."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from castiron._frontends.torch.converters import layers, reductions
from castiron._frontends.torch.converters.complex_numbers import (
    Complex,
    converts_complex,
    is_complex,
    join,
    operand,
    product,
    promoted,
    split,
)
from castiron._frontends.torch.converters.creation import filled
from castiron._frontends.torch.converters.registry import CONVERTERS, Context, overloads
from castiron._ir.graph import Value
from castiron._ir.sizes import Symbolic
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import name_of, pytree
from castiron._support.dtypes import DType

# By the places of the arguments that hold numbers, rather than shapes, indices or masks.
_BY_PARTS = {
    (): """zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty
        empty_strided""",
    (0,): """view _unsafe_view reshape view_copy flatten.using_ints unflatten.int unsqueeze
        unsqueeze_copy squeeze squeeze.dim squeeze.dims squeeze_copy.dim squeeze_copy.dims view_as
        reshape_as clone contiguous alias alias_copy detach detach_copy lift_fresh_copy lift
        lift_fresh _to_copy to.dtype to.dtype_layout to.device to.other type_as expand expand_copy
        expand_as broadcast_to repeat meshgrid meshgrid.indexing permute permute_copy transpose.int
        transpose_copy.int t t_copy slice.Tensor slice_copy.Tensor narrow narrow_copy select.int
        select_copy.int split.Tensor split_copy.Tensor split_with_sizes split_with_sizes_copy chunk
        unbind.int unbind_copy.int flip cat concat stack reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d index.Tensor
        _unsafe_index.Tensor index_select embedding take gather diagonal diagonal_copy unfold
        unfold_copy as_strided as_strided_copy scalar_tensor neg sum sum.dim_IntList mean mean.dim
        cumsum any any.dim any.dims dropout""",
    (1,): "full full_like fill.Scalar fill.Tensor copy",
    (2,): "new_full",
    (0, 1): "slice_scatter select_scatter diagonal_scatter as_strided_scatter linspace",
    (1, 2): "where.self where.ScalarOther where.ScalarSelf where.Scalar",
    (0, 2): """constant_pad_nd masked_fill.Scalar masked_fill.Tensor masked_scatter index_put
        _unsafe_index_put put""",
    (0, 3): "pad scatter.src scatter.value scatter_add index_copy index_add",
}


def _by_parts(target: Any, places: Collection[int], c: Context, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_complex, kwargs.values())):
        raise Unsupported("its factor must be real")

    def real(x: Any) -> Any:
        return x.real if isinstance(x, Complex | complex) else x

    def imag(x: Any) -> Any:
        if isinstance(x, Complex | complex):
            return x.imag
        return 0 if isinstance(x, int | float | Symbolic) else x and promoted(c, x, x.dtype).imag

    def of_part(part: Callable[[Any], Any]) -> Any:
        parts = (pytree.tree_map(part if i in places else real, x) for i, x in enumerate(args))
        return CONVERTERS[target].convert(c, *parts, **kwargs)

    if any(map(is_complex, pytree.tree_leaves(c.traced.meta["val"]))):
        return pytree.tree_map(functools.partial(Complex, c), of_part(real), of_part(imag))
    if c.result.dtype == DType.bool:
        return c.apply("bitwise_or", *(c.cast(of_part(x), DType.bool) for x in (real, imag)))
    return of_part(real)  # a cast to a real dtype drops the imaginary part


for _places, _names in _BY_PARTS.items():
    for _name, _target in zip(_names.split(), overloads(_names), strict=True):
        converts_complex(_name)(functools.partial(_by_parts, _target, _places))

converts_complex("ones ones_like new_ones")(lambda c, *_, **__: filled(c, 1))
converts_complex("view_as_real view_as_real_copy", whole=True)(lambda _, z: join(z))
converts_complex("view_as_complex view_as_complex_copy", whole=True)(split)
converts_complex("real", whole=True)(lambda _, z: z.real if isinstance(z, Complex) else z)
converts_complex("imag", whole=True)(lambda _, z: z.imag)
converts_complex("resolve_conj resolve_neg", whole=True)(lambda _, x: x)
# PyTorch only marks these, and applies them later. The values are the same.
converts_complex("conj _conj _conj_copy conj_physical _conj_physical", whole=True)(
    lambda _, z: z.conj() if isinstance(z, Complex) else z
)
converts_complex("_neg_view _neg_view_copy", whole=True)(
    lambda c, z: -z if isinstance(z, Complex) else c.apply("neg", z)
)


@converts_complex("view.dtype view_copy.dtype")
def view_as_dtype(c: Context, x: Complex | Value, _: Any) -> Complex | Value:
    if x.dtype != c.result.dtype:
        raise Unsupported("a complex tensor can be viewed only in the dtype of its parts")
    flat, shape = join(x) if isinstance(x, Complex) else x, c.result.shape
    return (
        split(c, c.reshape(flat, (*shape, 2))) if is_complex(c.traced) else c.reshape(flat, shape)
    )


@converts_complex("matmul mm bmm mv dot")
def matmul(c: Context, left: Complex, right: Complex) -> Complex:
    return product(functools.partial(layers.matmul, c), left, right)


converts_complex("vdot")(lambda c, left, right: matmul(c, left.conj(), right))


@converts_complex("addmm baddbmm addmv")
def addmm(c: Context, bias: Complex, left: Any, right: Any, beta: Any, alpha: Any) -> Complex:
    y = matmul(c, left, right) * operand(c, alpha, c.dtype)
    return y if beta == 0 else y + bias * operand(c, beta, c.dtype)


def _layer(target: Any, c: Context, x: Complex, weight: Complex, bias: Any, *rest: Any) -> Complex:
    y = product(lambda a, b: CONVERTERS[target].convert(c, a, b, None, *rest), x, weight)
    space = 0 if name_of(target) == "linear" else weight.rank - 2
    return y + bias.map(lambda part: c.reshape(part, part.shape + (1,) * space)) if bias else y


for _name in """linear conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding convolution
        conv_transpose1d conv_transpose2d.input conv_transpose3d.input""".split():
    converts_complex(_name)(functools.partial(_layer, *overloads(_name)))


@converts_complex("var.correction")
def variance(c: Context, z: Complex, *args: Any, **options: Any) -> Value:
    each = z.map(lambda part: reductions.variance("var", c, part, *args, **options))
    return c.apply("add", each.real, each.imag)


converts_complex("std.correction")(lambda c, *a, **k: c.apply("sqrt", variance(c, *a, **k)))
