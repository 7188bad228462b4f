"""Calls of every function in the table, as source. `table_check.py` draws the variables that each one names.

a, b    arrays of one shape, each of any dtype      c       an array that broadcasts to them
x, y    the same, of one float dtype                z       the same, complex
mask    bools of that shape                         i       indices into `axis`, of that shape
m, n    matrices [p, q] and [q, p]                  s       a well-conditioned matrix [p, p] of floats
v, w    vectors [p] and [q]                         j       a vector of indices into p
axis    an axis of `a`                              axes    None, an axis, or several
keep    a bool                                      k       an int from -2 to 2
dtype   a dtype that every one can be cast to       one     one of its arguments
"""

import numpy as np

from egfuse.jit.table import pytorch


def _each(names, *sources):
    return {name: [source.replace("$", name) for source in sources] for name in names.split()}


def _listed(text):
    """Lines of `names: source`, where $ stands for each name."""
    cases = {}
    for line in text.strip().splitlines():
        names, _, source = line.partition(": ")
        for name in names.split():
            cases.setdefault(name, []).append(source.replace("$", name))
    return cases


NUMPY = _listed("""
sum prod max min amax amin any all mean var std ptp count_nonzero average median nanmedian: np.$(a, axes, keepdims=keep)
nansum nanprod nanmax nanmin nanmean nanvar nanstd: np.$(a, axis=axes, keepdims=keep)
sum prod nansum nanprod: np.$(a, axes, dtype, None, keep, 2, mask)
max min: np.$(a, axes, initial=1, where=one(True, mask))
any all mean var nanmean nanstd: np.$(a, axes, where=mask)
var std nanvar nanstd: np.$(a, axes, one(None, "f8"), **{one("ddof", "correction"): one(1, 0.5, 3)})
sum mean max std: np.$(x, axis, out=np.empty_like(y.sum(axis, keepdims=True)), keepdims=True)
sum mean var std any all count_nonzero nansum nanmean: np.$(a[mask])
prod max min ptp nanmax: np.$(a.real[mask])
sum mean std: np.$(m[v > 0], axis=one(0, None, (0, 1))), np.$(m[:, w > 0], axis=-1)
argmax argmin nanargmax nanargmin: np.$(a, one(None, axis), keepdims=keep)
cumsum cumprod nancumsum nancumprod: np.$(a, one(None, axis), one(None, dtype))
cumulative_sum cumulative_prod: np.$(a, axis=axis, include_initial=keep)
average: np.average(a, axes, b), np.average(m, 1, w, keepdims=keep)
diff: np.diff(a, one(0, 1, 2), axis), np.diff(a, axis=axis, prepend=one(0, b), append=one(1.5, b))
gradient: np.gradient(a), np.gradient(m, 0.5, axis=one(0, -1)), np.gradient(m, 2, 3.0), np.gradient(v, edge_order=2)
trapezoid: np.trapezoid(a, axis=axis, dx=one(1.0, 2)), np.trapezoid(m, w), np.trapezoid(x, y, axis=axis)
zeros ones empty: np.$((2, k + 2), one(None, dtype), one("C", "F"), like=a) * ("$" != "empty" or np.False_) == 1
full: np.full((2, 3), one(1, 2.5, True, 1j, [1, 2, 3]), one(None, dtype), like=a), np.full(2, v[0], like=a)
full: np.full(2, v[0]), np.r_[0, v, 1.5, w[0], 1:3], np.c_[m, v]
zeros_like ones_like: np.$(one(a, a.T), one(None, dtype), one("K", "C", "F", "A"), shape=one(None, 3, (2, 3)))
empty_like: np.empty_like(a, one(None, dtype)).shape, np.empty_like(a).dtype
full_like: np.full_like(a, one(1, 2.5, True)), np.full_like(z, 2j, shape=(2, 2)), np.full_like(x, y)
arange: np.arange(k, one(5, 4.5), one(1, 2, 0.3), dtype=one(None, dtype), like=a)
linspace: np.linspace(x, one(y, 2), one(2, 5), keep), a.__array_namespace__().linspace(0, k, 4, dtype=dtype)
eye: np.eye(3, one(None, 2), k, dtype, like=a)
array asarray asanyarray: np.$(one(a, a.T), one(None, dtype), like=a), np.$([a, b]), np.$([[v[0], 1], [2.5, w[0]]])
array asarray: np.$(a.T, order="C"), np.$(a, copy=one(None, True))
array: np.array(one(a, a.T), ndmin=one(1, 3)), np.asarray(one(a, a.T), order="F")
ascontiguousarray asfortranarray: np.$(one(a, a.T, a[::2], a.sum()))
from_dlpack: a.__array_namespace__().from_dlpack(a)
copy: np.copy(one(a, a.T), one("K", "C", "F"))
astype: np.astype(a, one(dtype, a.dtype, bool), copy=keep)
meshgrid: np.meshgrid(v, w, *one([], [j]), indexing=one("xy", "ij"), sparse=keep)
shape ndim size iscomplexobj isrealobj: np.$(a)
result_type: np.result_type(a, b, one(1, 1.0, "f4"))
can_cast: a.__array_namespace__().can_cast(a, dtype)
reshape: np.reshape(one(a, a.T), one(-1, (1, -1), a.shape[::-1]), one("C", "F")), np.reshape(a, -1, copy=True)
ravel: np.ravel(one(a, a.T, a[::2], a[..., :1]), one("C", "F"))
transpose: np.transpose(a), np.transpose(m, (-1, 0))
matrix_transpose linalg.matrix_transpose flipud fliplr linalg.diagonal linalg.trace: np.$(one(m, m[None]))
swapaxes moveaxis: np.$(a, axis, one(0, -1))
squeeze: np.squeeze(a), np.squeeze(a[None], 0)
expand_dims: np.expand_dims(a, one(axis, (0, -1)))
atleast_1d atleast_2d atleast_3d: np.$(a), np.$(a.sum(), v, 1)
broadcast_to: np.broadcast_to(c, (2, *a.shape))
broadcast_arrays: np.broadcast_arrays(a, c)
flip fft.fftshift fft.ifftshift: np.$(a, axes)
rot90: np.rot90(m, k + 1, one((0, 1), (1, 0)))
rollaxis: np.rollaxis(a, axis, one(0, 1, -1, a.ndim))
dsplit: np.dsplit(m[None], one(1, [1]))
diagflat: np.diagflat(one(m, v), k)
isreal iscomplex: np.$(one(a, z))
apply_along_axis: np.$(one(np.sum, lambda row: row[::-1], lambda row: np.outer(row, row)), axis, x)
piecewise: np.piecewise(x, [x < 0, x > 1], [lambda t: -t, 2, *one([], [lambda t: t - t.mean()])])
nonzero where: [each.sum() for each in np.$(a)], x[np.$(mask)].sum(), x.__setitem__(np.$(mask), 2)
flatnonzero: np.flatnonzero(a).sum(), m[np.flatnonzero(v)].sum(axis=0)
ix_: s[np.ix_(j, one(j, [0]))]
diag_indices_from: s[np.diag_indices_from(s)]
tril_indices_from triu_indices_from: m[np.$(m, k)]
put: np.put(s, j, one(1, j * 2)), s.flat[one(0, j, slice(None, None, 2))], s.flat.__setitem__(slice(None, None, 2), 3)
linalg.lstsq: [each.sum() for each in np.linalg.lstsq(one(s, s[:, :1]), one(s, s[0]))]
logspace geomspace: np.$(s[0, 0] / 9, 2, 4)
polyder polyint: np.$(v, 1)
polyfit: np.polyfit(np.arange(p + 1, like=s), np.append(s[0], 1), 1)
average: np.average(s[0], weights=np.arange(p, like=s) + 1, returned=True)
roll: np.roll(a, j[0])
roll: np.roll(a, k * 2, axes), np.roll(m, (k, 1), one(0, (0, 1), (1, 1)))
concatenate: np.concatenate([a, b], one(None, axis), dtype=one(None, dtype)), np.concatenate((v, [1], np.ones(2, "f4")))
stack: np.stack([a, b], axis), np.stack(m)
vstack hstack dstack column_stack: np.$([a, b])
append: np.append(a, one(1, b)), np.append(a, b, axis)
split array_split: np.$(a, one(1, 2, 3, [1], [2, 1, 9]), axis)
hsplit vsplit: np.$(m, one(1, [1, 2]))
unstack: np.unstack(a, axis=axis)
tile: np.tile(a, one(2, (2, 1), (1, 2, 1, 2), 0))
repeat: np.repeat(a, k + 2, one(None, axis)), np.repeat(m, np.arange(p), 0)
pad: np.pad(a, one(1, (2, 0), (0, 3), 5), one("constant", "edge", "reflect", "symmetric", "wrap", "maximum"))
pad: np.pad(m, ((1, 2), (0, 1)), constant_values=one(3, (1, 2), ((1, 2), (3, 4)), m[0, 0]))
lib.stride_tricks.sliding_window_view: np.$(m, (1, 2)), np.$(a, one(1, 2), axis), np.$(m, (2, 1), (0, 0))
diagonal trace: np.$(m[None] * v[:, None, None], k, *one((0, 1), (2, 0), (-1, -2)))
diag tril triu: np.$(one(m, v), k)
where: np.where(one(mask, b), a, one(c, 1, 2.5)), np.where(mask, 1, one(0, 0.5))
select: np.select([mask, b != 0], [a, one(c, 2)], one(0, 1.5))
take: np.take(a, i, one(None, axis)), np.take(v, [[0, 7], [-9, 1]], mode=one("wrap", "clip"))
take_along_axis: np.take_along_axis(a, i, axis)
put_along_axis: np.put_along_axis(x, i, one(y, 1), axis)
copyto: np.copyto(x, one(y, 2, mask), where=one(True, mask))
putmask: np.putmask(x, mask, one(y, 2))
fill_diagonal: np.fill_diagonal(m, one(1, m[0, : min(p, q)] * 2))
bincount: np.bincount(j % p, one(None, j / 2), minlength=p + 1)
clip: np.clip(a, one(None, -1, c), one(1, 0.5, 300)), np.clip(x, min=y), np.clip(x, 0, 1, out=y)
round around: np.$(a, one(0, 1, -1)), np.$(x / 3, 2)
fix real imag angle isposinf isneginf nan_to_num sinc i0 sort_complex ediff1d unwrap: np.$(a)
angle: np.angle(z, deg=True)
nan_to_num: np.nan_to_num(x, keep, 1, 2.5, -3)
isclose allclose array_equal: np.$(a, one(a, b, 1), equal_nan=keep)
isclose: np.isclose(x, y, 0.5, one(0, 1))
polyval: np.polyval(one(v, [1, 2.5]), a)
dot: np.dot(one(m, w, m[None], 2), one(n, w, n[None], w[0]))
inner: np.inner(one(m, w), one(n.T, w, 2))
vdot kron: np.$(a, b)
kron: np.kron(m, v)
outer linalg.outer: np.$(v, w)
tensordot linalg.tensordot: np.$(m, n, axes=one(0, 1, ([0, 1], [1, 0])))
linalg.matmul: np.linalg.matmul(m, one(n, w))
linalg.vecdot: np.linalg.vecdot(a, b, axis=axis)
linalg.multi_dot: np.linalg.multi_dot([v, m, n, m])
linalg.matrix_power: np.linalg.matrix_power(s, k + 1)
einsum: np.einsum(one("ij,jk", "ij,ji->", "ij,jk->kij"), m, n), np.einsum(m, [0, 1], w, [1], v, [0], [1])
einsum: np.einsum(one("ii->i", "ii", "ij->ji", "...j->..."), s), np.einsum("i,->i", v, 2, optimize=True)
cross linalg.cross: np.$(np.stack([a, b, a]), np.stack([b, b, a]), axis=0)
linalg.vector_norm: np.$(a, axis=axes, keepdims=keep, ord=one(2, 1, 0, 3, -1, np.inf, -np.inf))
linalg.norm: np.$(a, one(None, 1, 2, np.inf, -np.inf), axes, keep)
linalg.norm linalg.matrix_norm: np.$(m, ord=one("fro", "nuc", 1, -1, 2, np.inf), keepdims=keep)
cov: np.cov(m, rowvar=keep, ddof=one(None, 0, 2)), np.cov(v, v * 2, bias=keep)
corrcoef: np.corrcoef(m, rowvar=keep), np.corrcoef(v), np.corrcoef(w, m)
convolve correlate: np.$(v, w, one("full", "same", "valid"))
sort argsort: np.$(a, one(None, axis), kind="stable")
partition argpartition: np.$(v, np.array([0]))
percentile quantile nanpercentile nanquantile: np.$(x, one(0.5, [0.25, 1]), axes)
searchsorted digitize: np.$(*(np.sort(v), a)[:: 1 if "$" == "searchsorted" else -1])
histogram histogram_bin_edges: np.$(a, 4, (-1, 2))
histogram2d: np.histogram2d(s[0], s[-1], 3)
histogramdd: np.histogramdd(s, 2)
interp: np.interp(x, [0, 1, 2], np.ones(3) * y.sum())
isin: np.isin(a, one(v, [1, 2]))
lexsort: np.$((v, v[::-1]))
block: np.block([v, w])
choose: np.choose(j % 2, [j, -j])
delete resize vander: np.$(v, 1)
insert: np.insert(v, [0, 1], 1)
packbits: np.packbits(mask)
unpackbits: np.unpackbits(mask.astype("u1"))
polyfit: np.polyfit(np.arange(p), s[0], 0)
ravel_multi_index: np.ravel_multi_index((j, j), (p, p), mode="wrap")
unravel_index: np.unravel_index(j % p, (p, 2))
fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft: np.$(a, one(None, 4), axis)
fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn: np.$(m)
linalg.cholesky linalg.cond linalg.det linalg.eigh linalg.eigvalsh linalg.inv linalg.matrix_rank: np.$(s)
linalg.pinv linalg.qr linalg.slogdet linalg.svd linalg.svdvals: np.$(one(s, s[None]))
linalg.solve: np.$(s, v)
""")

_UFUNCS = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc) and each is not np.isnat}
UFUNCS = {
    name: (
        ["np.$(a)", "np.$(a, dtype=dtype)", "np.$(x, out=y, where=mask)"]
        if ufunc.nin == 1
        else ["np.$(a, one(b, c, 2, 0.5, np.float32(2), [1]))", "np.$(x, one(a, 2), out=y, where=one(True, mask))"]
    )
    for name, ufunc in _UFUNCS.items()
    if not ufunc.signature
}
UFUNCS = {name: [source.replace("$", name) for source in sources] for name, sources in UFUNCS.items()} | _listed("""
matmul: np.matmul(one(m, w, m[None]), one(n, w)), np.matmul(s, s, out=s)
vecdot: np.vecdot(a, b, axis=axis)
.reduce: one(np.add, np.multiply, np.maximum, np.logical_or, np.bitwise_xor, np.fmin).reduce(a, axes, keepdims=keep)
.reduce: np.add.reduce(a, axes, dtype, initial=1, where=mask), np.minimum.reduce(a)
.accumulate: one(np.add, np.multiply, np.maximum, np.minimum, np.logical_and, np.subtract).accumulate(a, axis)
.reduceat: np.add.reduceat(m, [0, p - 1])
.outer: one(np.add, np.less, np.hypot).outer(a, v)
.at: one(np.add, np.subtract, np.maximum).at(s, one(j, (j, j[::-1]), (slice(None), j), 0, s > 1), one(1, v[0]))
.at: np.add.at(v, j, j), np.negative.at(s, j)
""")
UFUNCS["reciprocal"] = ["np.reciprocal(a + (a == 0)), np.reciprocal(x)"]  # 1 // 0 is undefined
UFUNCS |= _each("matvec", "np.matvec(m, w)") | _each("vecmat", "np.vecmat(v, m)") if hasattr(np, "matvec") else {}

METHODS = _listed("""
all any max min mean prod std sum var: a.$(axes, keepdims=keep)
argmax argmin cumsum cumprod: a.$(axis)
argsort: a.argsort(axis, "stable")
argpartition: v.argpartition(0)
conj conjugate copy flatten ravel round squeeze transpose: one(a, a.T).$()
diagonal trace: m.$(k)
astype: a.astype(dtype, one("K", "C"), copy=keep), a.astype(dtype, "F")
choose: (j % 2).choose([j, -j])
clip: a.clip(0, 1), a.clip(max=2)
dot: m.dot(w)
fill: a.fill(1)
put: a.put(0, 1)
nonzero: a.nonzero()[0].sum()
partition: v.partition(0)
sort: a.sort(axis)
repeat take: a.$(one(0, 1), axis)
reshape: a.reshape(-1), m.reshape(q, p), m.reshape((1, -1)), v[:1].reshape(())
searchsorted: np.sort(v).searchsorted(w)
swapaxes transpose: m.$(1, 0)
to_device: a.to_device(a.device)
view: a.view(), x.view(f"i{x.itemsize}")
item: a.__array_namespace__().arange(5).sum().item()
T real imag size nbytes itemsize: a.$
operators: round(x.sum() / 3, 1), a + [1], [2.0] * v[:1], divmod(x, 2)
operators: a * one(1j, np.complex64(2)), z ** one(2, -3, 0, 0.5, z), 1 / z
""")

INDEXING = _listed("""
read: (t := m[None] * v[:, None, None])[one(0, j, ..., slice(1, None)), one(j, -1, j[:, None], None), one(0, [0], ...)]
read: m[one(j, [0, -1], np.arange(p) % 2 == 0, [[0], [0]], [], v.argmax())], m[j, j % q], m[:, np.int64(0)]
read: m[np.ix_([0, 0], [-1])], m[np.ones((p, q), bool)], m[j[:, None], None, np.arange(q)], m[[j[0], 0]]
write: s.__setitem__((one(j, 0, slice(None), [0, 0]), one(j, -1, np.arange(p)[:, None])), one(1, v[0]))
write: s.__setitem__((j, j[::-1]), j), m.T.__setitem__((..., np.arange(p) > 0), 1), v.__setitem__([0, -1, 0], [1, 0, 1])
write: (t := s * 2).__setitem__((np.arange(p), v.argsort()), t[0]), t, np.einsum("ii->i", s).__iadd__(1)
mask: a.__setitem__(mask, one(1, a[mask] * a[mask], b[mask] != 0))
mask: s.__setitem__((v != 0, one(0, slice(1, None))), 2), s.__setitem__((slice(None), v != 0), s[:, v != 0] / 2)
mask: (t := s[None] * s[:, None]).__setitem__((0, slice(None), v != 0), s[0]), t
mask: x.__setitem__(mask, x[mask] - x[mask].mean()), z.__setitem__(mask, z[mask] ** 2 + y[mask])
mask: s.__setitem__(s.argmax(0) == np.arange(p), s[::-1] * 2)
complex: z.__imul__(x), z.real.__iadd__(1), z[..., :1].__setitem__(..., 2j), z[::-1] * 1
""")

TORCH = _each(" ".join(pytorch._DTYPES), "one(mask, j, s).$().double()")
TORCH |= {
    name: [source.replace("$", name) for source in sources]
    for name in pytorch._ELEMENTWISE
    for sources in [["a.$()", "torch.$(a)", "x.$_()", "a.$(one(b, c, 2))", "torch.$(a, c)", "x.$_(y)"]]
}
TORCH |= _listed("""
add sub: a.$(one(b, 2)), torch.$(x, y, alpha=2), x.$_(y), torch.ones(1) + a, torch.$(x, 1, out=y)
div: a.div(one(x, 2), rounding_mode=one(None, "floor", "trunc")), torch.ones(1) / a
addcdiv addcmul: x.$(y, x, value=2)
lerp: x.lerp(y, one(0.25, 0.75, y))
sum mean amax amin all any logsumexp: a.$(one(axis, (0,)), keep), torch.$(a, dim=axis, keepdim=keep)
sum prod mean max min all any argmax argmin var std norm: a.$()
sum mean max: a[mask].$()
prod argmax argmin max min: a.$(axis, keep)
max min: torch.$(a, b), a.$(dim=axis).indices
var std: a.$(axes, keepdim=keep, correction=one(0, 1)), torch.$(x, axis, False)
norm: x.norm(one(1, 2, 3, float("inf")), axis, keep)
cumsum cumprod softmax log_softmax: a.$(axis), torch.$(a, axis, dtype=torch.float64)
softmax log_softmax: torch.nn.functional.$(x, dim=axis)
relu silu gelu: torch.nn.functional.$(x)
relu: a.relu(), torch.nn.functional.relu(x, inplace=True)
gelu: torch.nn.functional.gelu(x, approximate="tanh")
linear: torch.nn.functional.linear(s, s[:1], one(None, s[0, :1]))
matmul mm: s.$(s.T), torch.ones(p, p, dtype=s.dtype) @ s
mv: s.mv(s[0])
dot outer: torch.$(s[0], s[-1])
bmm: s[None].bmm(s[None])
tensordot: torch.tensordot(s, s, one(1, ([0], [1])))
einsum: torch.einsum("ij,kj->ik", s, s), torch.einsum("ii->i", [s])
cat stack: torch.$([a, b], axis), torch.$((v, torch.ones(p)))
clamp clip: a.$(0, one(None, 1, 1.5)), x.$_(max=y)
clamp_min clamp_max: a.$(1)
clone contiguous detach sign round dim numel is_floating_point is_complex flatten squeeze conj: one(a, a[..., ::2]).$()
complex polar: torch.$(s, s.T) * one(1, 1j, s)
view_as_complex view_as_real: torch.view_as_real(torch.view_as_complex(torch.stack([s, s.T], -1)) * 2j) + 1
flip: a.flip(axis), torch.flip(m, dims=(0, 1))
zeros_like ones_like: torch.$(a, dtype=one(None, torch.int32), device=a.device)
empty_like: torch.empty_like(a).dtype
full_like: torch.full_like(a, 1)
new_zeros new_ones: a.$(2, 3), a.$((2,), dtype=torch.float64)
new_full: a.new_full((2, 1), 1)
gather: a.gather(axis, i.abs() % a.size(axis)), m.gather(0, (j.abs() % p)[:, None])
index_select: m.index_select(0, j.abs() % p)
masked_fill: a.masked_fill(mask, 1), x.masked_fill_(mask, float("-inf"))
where: torch.where(mask, a, one(b, 1, 0.5)), a.where(mask, b)
repeat: m.repeat(2, 1, 3)
roll: a.roll(k), a.roll(k, axis)
tril triu diagonal: m.$(k)
diagonal: s.diagonal().add_(1)
broadcast_to expand: v[:, None].$((2, -1, 3))
expand_as: c.expand_as(a)
chunk split: a.$(one(1, 2, 3), axis)
split: m.split([1, p - 1])
copy_: x.copy_(c != 0)
fill_: a.fill_(1)
zero_: a[0].zero_()
flatten: a.flatten(axis), m[None].flatten(0, 1)
item: a + torch.arange(3).sum().item()
movedim transpose: a.$(axis, 0)
narrow: a.narrow(axis, one(0, -1), 1)
permute: m.permute(1, 0), torch.permute(m, (-1, 0))
reshape view: m.$(q, p), a.$(-1), m.T.$((1, -1))
reshape_as view_as: m.$(n)
select: a.select(axis, -1)
squeeze unsqueeze unbind: a.$(axis)
t: m.t()
to: a.to(torch.float64), a.to(x), a.to(a.device, copy=keep), a.to("cpu", torch.bool)
type_as: a.type_as(x)
unflatten: a.unflatten(axis, (1, -1))
sort argsort: a.$(dim=axis, stable=True)
topk kthvalue: x.$(1, axis).values
cummax cummin logcumsumexp median: x.$(axis)
quantile: s.quantile(0.25)
bucketize searchsorted: torch.$(s[0].sort().values, s[-1].sort().values)
cdist: torch.cdist(s, s + 1)
conv1d conv2d conv3d: torch.nn.functional.$(*[s.reshape(p, p, *[1] * int("$"[4]))] * 2)
det inverse trace diag diag_embed cov corrcoef sinc angle nanmean cpu: s.$()
max: a.max(np.int64(axis))
pow: torch.ones(1) ** x
round: torch.round(x, decimals=1)
leaky_relu elu: torch.nn.functional.$(x), torch.nn.functional.$(y, 0.5, keep)
leaky_relu elu: torch.nn.functional.$_(x)
softplus: torch.nn.functional.softplus(x * 9, one(1, 2), one(20, 3))
layer_norm: torch.nn.functional.layer_norm(s, one((p,), (p, p))), torch.nn.functional.layer_norm(s, [p], s[0], s[-1])
normalize: torch.nn.functional.normalize(x, one(2, 1, 3), axis)
mse_loss l1_loss: torch.nn.functional.$(x, y, reduction=one("mean", "sum", "none"))
pad: torch.nn.functional.pad(m, one((1, 2), (0, 1, 2, 0), (-1, 1)), value=one(None, 1))
one_hot: torch.nn.functional.one_hot(j.abs(), 7)
dropout: torch.nn.functional.dropout(x, 0.5, False)
diff: a.diff(one(1, 2), axis), torch.diff(x, prepend=y)
nan_to_num: a.nan_to_num(), torch.nan_to_num(x, 1, 2, neginf=-3)
nansum count_nonzero: a.$(), torch.$(a, dim=axis)
concat hstack vstack: torch.$([a, b])
tile: a.tile(one(2, (2, 1)))
repeat_interleave: a.repeat_interleave(2, one(None, axis))
meshgrid: torch.meshgrid(s[0], s[1:, 0], indexing=one("ij", "xy"))
nonzero: a[a.nonzero(as_tuple=True)].sum(), x[torch.where(mask)].sum()
swapaxes: a.swapaxes(axis, 0)
unfold: a.unfold(axis, one(1, 2), one(1, 2))
linalg_norm linalg_vector_norm: getattr(torch.linalg, "$"[7:])(x, one(1, 2, 3), one(None, axis), keep)
linalg_norm: torch.linalg.norm(x)
linalg_cross: torch.linalg.cross(s[:, [0, 0, -1]], s[:, [-1, 0, 0]])
cross: torch.cross(s[:, [0, 0, -1]], s[:, [-1, 0, 0]], dim=1)
kron xlogy cosine_similarity: torch.$(s, s + 1)
std_mean var_mean trapezoid: torch.$(s)
index_add: s.index_add(0, j % p, s[j]), s.index_add_(0, j % p, s[j])
scatter scatter_add: s.$(0, j[:1, None] % p, s), s.$_(1, j[:1, None] % p, s * 2)
scatter_reduce: s.scatter_reduce(0, j[:1, None] % p, s, "amax")
take_along_dim: torch.take_along_dim(s, j[:, None] % p, 0)
avg_pool1d avg_pool2d max_pool1d max_pool2d adaptive_avg_pool2d group_norm: torch.nn.functional.$(s[None], 1)
interpolate: torch.nn.functional.interpolate(s[None], scale_factor=2)
cross_entropy nll_loss: torch.nn.functional.$(s, s.argmin(1))
rms_norm: torch.nn.functional.rms_norm(s, [p], one(None, s[0]), one(None, 1e-6))
embedding: torch.nn.functional.embedding(j.abs() % p, m, one(None, 0))
addmm: torch.addmm(s[0], s, s.T, alpha=2)
baddbmm: s[None].baddbmm(s[None], s[None])
isclose: torch.isclose(x, y, atol=1)
scaled_dot_product_attention: torch.nn.functional.$(s[None], s[None], s[None], is_causal=keep)
binary_cross_entropy_with_logits: torch.nn.functional.$(s, s.sigmoid())
""")
for _name in pytorch.CALLED:
    if _name not in TORCH:
        TORCH[_name] = [f"torch.{_name.replace('_', '.', 1)}({'s, s' if _name == 'linalg_solve' else 's'})"]

# On the arrays of `table_check.Edge`. Those that do not start with `np.` are PyTorch's.
EDGES = [
    "np.power(y := x * -np.inf, 0.5), y ** 0.5, y ** -0.5, y ** np.float32(0.5), (h * -np.inf) ** 0.5, i ** 0.5",
    "torch.pow(y := x * -np.inf, 0.5), y ** -0.5, y ** torch.tensor(0.5), (h * -np.inf) ** 0.5, i ** 0.5",
    "np.nansum(x[:1], 0, out=x[1]), np.nancumsum(h, 0, None, h)",
    "np.concatenate([u, 1], axis=None), np.concatenate([x, 1.5], axis=None)",
    "np.linalg.norm(x[0], np.float64(3))",
    "np.array([i[0, 0], 0.5], 'i8', like=i)",
    "np.linspace([0, 1, 2], x[0], 3)",
    "np.add.at(i[0], [0, 1, 2], u[0].astype('u8'))",
    "np.ravel(x).flat.__setitem__(np.array([[0, 1], [2, 3]]), [[6], [7], [8], [9]])",
    "torch.add(x, u, alpha=3), torch.sub(x, h, alpha=3), torch.sub(i, u, alpha=-1), x.add_(u, alpha=2)",
    "torch.addcmul(x, u, u), torch.addcmul(i, u, u, value=0.5)",
    "torch.addcdiv(h, h, h, value=100), torch.addcdiv(x, u, x + 1, value=3)",
    "torch.lerp(h, -h, 0.25)",
    "h.std(), h.std(1), z.std()",
    "x.sum(dtype=torch.uint8), x.cumsum(1, dtype=torch.uint8), u.copy_(x)",
    "u.__setitem__(0, x[0])",
    "u.clamp_min(-1)",
    "torch.einsum('ij->', u), torch.einsum('ij->i', u > 3), torch.einsum('ij,ij->i', u, u)",
    "torch.nn.functional.l1_loss(u, u.flip(0), reduction='sum'), torch.nn.functional.l1_loss(z, z * 2)",
    "torch.nn.functional.silu(z, inplace=True), torch.nn.functional.dropout(x[0].expand(2, 3), 0.5, False, True)",
    "x[:0].chunk(2)",
    "x.where(condition=u > 3, other=h)",
]
