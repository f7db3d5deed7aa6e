"""The table's rows against PyTorch, in every form in which PyTorch prints them."""

import pytest

from tests.formats.aten.printing import FORMS, check, programs

pytestmark = pytest.mark.parametrize("form", FORMS)


@programs("""
    x + y, x - v, x * s, x / positive, -x, 2 - x, 2 / positive, 2.5 * x
    torch.sub(x, y, alpha=3), torch.add(x, y, alpha=-0.5), torch.rsub(x, y, alpha=2)
    i + j, i * 2, i / j, i + 0.5, j * s, half * s, half + x, double * x, byte + 100, mask + mask, mask * 2
    j + i.sum(), half * 70000.0 / 70000.0, half * double.sum(), byte + j
    i // j, i % j, torch.fmod(i, j), torch.div(i, j, rounding_mode="trunc"), i // 3, i % -3
    x // positive, x % positive, torch.fmod(x, 0.7), torch.div(x, y, rounding_mode="floor")
    torch.addcmul(x, y, v, value=2), torch.addcdiv(x, y, positive, value=-3), torch.lerp(x, y, 0.3), x.lerp(y, v)
    x**2, x**3, positive**0.5, positive**-0.5, positive**-2, positive**x, 2**x, i**2, positive**1.7
    x.clamp(-0.5, 0.5), x.clamp(min=0), x.clamp_max(0.1), x.clamp(y, positive), i.clamp(0.5, 3), odd.clamp(-1, 1)
    odd.round(), odd.floor(), odd.ceil(), odd.trunc(), x.frac(), i.round(), torch.round(x, decimals=1)
    torch.where(mask, x, y), torch.where(mask, x, 0.0), torch.where(mask, i, x), x.masked_fill(mask, -inf)
    x.where(mask, y), torch.round(x * 100, decimals=-1), x.masked_fill(mask, s)
    odd.isnan(), odd.isinf(), odd.isfinite(), odd.nan_to_num(), odd.nan_to_num(1.0, 2.0, 3.0), odd.sign(), i.sign()
    x.exp(), x.expm1(), x.exp2(), positive.log(), positive.log1p(), positive.log2(), positive.log10(), j.exp()
    positive.sqrt(), positive.rsqrt(), x.reciprocal(), x.square(), x.abs(), x.erf(), x.erfc()
    x.sin(), x.cos(), x.tan(), x.atan(), x.sin().asin(), x.cos().acos(), x.sinh(), x.cosh(), x.tanh().atanh()
    torch.atan2(x, y), torch.logaddexp(x, y), torch.logaddexp(odd, odd), torch.maximum(odd, x), torch.min(odd, x)
    x < y, x <= 0.5, i > j, i >= 2.5, i == 2, odd != odd, byte < -1, byte > 0.5
    i & j, i | j, i ^ 5, ~i, ~mask, i << 2, i >> 1, torch.logical_and(x, i), mask.logical_not(), mask.logical_xor(i)
""")
def test_elementwise(text, form):
    check(text, form)


@programs("""
    odd.relu(), odd.sigmoid(), odd.tanh(), F.relu6(x * 5), F.silu(x), F.mish(x), F.logsigmoid(x)
    F.gelu(x), F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.prelu(x, v), F.glu(x)
    F.elu(x, 0.5), F.selu(x), F.celu(x, 2.0), F.softplus(x * 9, 2.0), F.threshold(x, 0.1, 7.0)
    F.elu(x, 0.5, False), F.leaky_relu(x * 1, 0.2, True), F.hardtanh(x, 0.0, 1.0, False), F.softmax(x, 1, 3)
    F.hardtanh(x), F.hardsigmoid(x * 4), F.hardswish(x * 4)
    x.softmax(0), F.softmax(t, -1), F.log_softmax(t, 1), s.softmax(0), half.softmax(1, dtype=torch.float32)
    F.dropout(x, 0.5, False), F.dropout(x, 0.0), F.dropout2d(image, 0.5, False)
""")
def test_activations(text, form):
    check(text, form)


@programs("""
    t.view(6, -1), t.reshape(4, 6), t.flatten(1), s.flatten(), t.unflatten(2, (2, 2)), x.view_as(x.t())
    t[:1].squeeze(), t[:1].squeeze(0), t.squeeze(1), t.unsqueeze(-1), t.permute(2, 0, 1), t.transpose(0, -1)
    x.t(), v.t(), x.T, t.mT, t.movedim(0, 2), v.expand(2, -1), s.expand_as(x), torch.broadcast_tensors(x, v)
    t[1], t[:, -1], t[..., 1:3], t[:, ::2], t[5:], t[-9:1], t[None, 0, :, None], t.narrow(2, -3, 2)
    t.split(3, 2), t.split([1, 2], 1), t.chunk(3, 2), x.chunk(2), t.unbind(1), empty.chunk(2)
    t.diagonal(1, 1, 2), square.diagonal(-1), t.unfold(2, 2, 1)
    torch.cat([x, y, w]), torch.cat([x, i], -1), torch.cat([empty, x]), torch.stack([x, y], -1)
    x.repeat(2, 1, 3), x.tile(2), x.repeat_interleave(2, 1), x.flip(0, 1), t.roll(1), t.roll((1, -5), (1, 2))
    F.pad(x, (1, 2)), F.pad(t, (1, -1, 0, 2), value=1.5), F.pixel_shuffle(image, 2)
    F.pad(image, (2, 1, 0, 3), "reflect"), F.pad(t, (2, 1), "replicate"), F.pad(image, (2, 1, 1, 3), "circular")
    F.pad(image, (-1, 1, -2, 1), "circular"), F.pad(image, (-1, 3, 2, -4), "reflect"), F.pad(t, (-1, 2), "replicate")
    torch.slice_scatter(x, y[:, :2], 1, 0, 4, 2), torch.select_scatter(x, v, 0, -1)
    x.view(x.size(1), x.size(0) * x.dim() // 2), x / x.size(-1), t.reshape(t.shape[0], -1), x[: x.shape[0] - 1]
""")
def test_views(text, form):
    check(text, form)


@programs("""
    x + torch.zeros(3, 4), x * torch.ones(4), x + torch.full((3, 1), 2.5), i + torch.full((4,), 2)
    torch.zeros_like(i), torch.ones_like(x, dtype=torch.int32), torch.full_like(x, 3), x.new_zeros(2), j.new_ones(1, 2)
    x + torch.arange(4), i + torch.arange(1, 9, 2), v + torch.arange(1, 0, -0.25), x + torch.linspace(-1, 2, 4)
    x + torch.eye(3, 4), square + torch.eye(4), t.tril(), t.triu(1), x.tril(-1)
    x.double(), x.half(), (x * 3).long(), i.float(), x.bool(), x.to(torch.float64), x.type_as(i), i.to(x), x.cpu()
    x + torch.tensor([1.0, 2, 3, 4]), x.new_full((2,), 1.5), torch.arange(4, dtype=torch.int32) + j
    x.clone(), x.t().contiguous(), x.detach()
""")
def test_creation(text, form):
    check(text, form)


@programs("""
    F.embedding(places, w), x.index_select(1, index), x.gather(1, places), F.one_hot(index, 5)
    x.scatter(1, places, y), x.scatter(1, places, 2.0), x.scatter_add(1, places, y)
    x.scatter_reduce(1, places, y, "amax"), x.scatter_reduce(1, places, y, "prod", include_self=False)
    x.index_add(0, index, y, alpha=2), x.index_copy(0, index, y), x.index_fill(1, index, 9.0)
    x[index], x[:, index - 3], x[index, index], t[:, index, index], image[index % 2, :, index], t[..., places]
    x[mask], t[:, mask], mask.nonzero(), x.masked_select(mask)
    x.index_put((index, index), u), x.index_put((index // 2,), y, accumulate=True), x.index_put((mask,), s)
""")
def test_indexing(text, form):
    check(text, form)


@programs("""
    t.sum(), t.sum(1), t.sum((0, 2), keepdim=True), j.sum(), mask.sum(0), s.sum(0), empty.sum(0)
    t.mean(), t.mean(-1), t.prod(), t.prod(1), x.sum(dtype=torch.float64), half.mean(0)
    t.max(), t.max(1), t.min(0, True), t.amax((0, 1)), t.amin(), t.argmax(), t.argmin(1), odd.max(0), i.max(1)
    mask.any(), mask.all(1), i.all(0), byte.any(), t.cumsum(1), j.cumsum(0), t.cumprod(-1), t.logsumexp(1)
    t.var(), t.var(1), t.std(-1, unbiased=False), t.var((0, 2), correction=2, keepdim=True), torch.var_mean(t, 0)
    t.norm(), t.norm(1, 2), t.norm(p=3, dim=0), torch.linalg.vector_norm(t, inf, 1), t.sum_to_size(3, 1)
    t.topk(2), t.topk(1, 0, False), t.sort(), t.sort(1, True), t.argsort(0), i.sort(stable=True, descending=True)
""")
def test_reductions(text, form):
    check(text, form)


@programs("""
    x @ square, t @ square, t @ v, v @ square, v @ v, t @ t.mT, torch.mm(x, w.t()), torch.outer(u, v)
    torch.addmm(v, x, square, beta=0.5, alpha=2), torch.addmm(odd, x, square, beta=0), torch.addmv(u, x, v)
    torch.baddbmm(u, t, t.mT, alpha=3), F.linear(t, w), F.linear(x, square, v), F.linear(v, w)
    F.scaled_dot_product_attention(t, t, t), F.scaled_dot_product_attention(t, t, t, is_causal=True, scale=0.3)
    F.scaled_dot_product_attention(t, square, square, mask), F.scaled_dot_product_attention(t, square, square, x)
    F.scaled_dot_product_attention(image, image, image, is_causal=True)
    torch.einsum("bij,bkj->bik", t, t), torch.einsum("ij,j", x, v), torch.einsum("...i, ki -> k...", t, w)
    torch.einsum("ij->", x), torch.einsum("i,j,ij->ji", u, v, x), torch.einsum("bij,bij->b", t, t[:1, :1])
    F.conv2d(image, kernel, v, groups=2), F.conv2d(image[0, :2], kernel, None, (2, 1), (1, 2), (1, 2))
    F.conv2d(image[:, :2], kernel[..., :2], padding="same"), F.conv1d(image[:, :2, 0], kernel[:, :, 0], v, 2, 1)
    F.conv_transpose2d(image, kernel, v, 2, 1, 1, 2), F.conv_transpose1d(image[0, None, :, 0], kernel[:, 0, None, 0])
    F.conv_transpose2d(image, kernel, None, (3, 1), (4, 0), (2, 0), 1, (1, 2))
    F.max_pool2d(image, 2), F.max_pool2d(image, 3, 2, 1, ceil_mode=True), F.max_pool1d(t, 2, 1, dilation=2)
    F.max_pool2d(image, 3, 2, 1, return_indices=True)
    F.avg_pool2d(image, 2), F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool2d(image, 3, 2, 1, True, False)
    F.avg_pool2d(image, 2, ceil_mode=True, divisor_override=3), F.avg_pool1d(t, 3, 1, 1)
    F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool2d(image, (3, 2)), F.adaptive_avg_pool1d(t, 6)
    F.interpolate(image, scale_factor=2.0), F.interpolate(image, (5, 9)), F.interpolate(t, scale_factor=1.5)
    F.interpolate(image, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True)
    F.interpolate(image, (9, 4), mode="bilinear"), F.interpolate(t, 7, mode="linear", align_corners=True)
""")
def test_products_and_windows(text, form):
    check(text, form)


@programs("""
    F.layer_norm(t, (4,), v, v), F.layer_norm(t, (3, 4)), F.rms_norm(t, (4,), v), F.group_norm(image, 2, v, v)
    F.batch_norm(image, v, v.exp(), v, v), F.batch_norm(x, None, None, training=True), F.instance_norm(image)
    F.batch_norm(image, v, positive[0], training=True, momentum=0.25)
    F.instance_norm(image, v, v.exp(), v.sin(), v.cos(), False), F.nll_loss(x, index, None, None, 1)
    F.normalize(x), F.normalize(t, 1.0, -1)
    F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.mse_loss(x, y, reduction="none")
    F.cross_entropy(x, index), F.cross_entropy(x, index, v.exp(), ignore_index=0), F.nll_loss(x, index, reduction="sum")
""")
def test_norms_and_losses(text, form):
    check(text, form)


@programs("""
    F.cross_entropy(x, index, v.exp(), ignore_index=0, label_smoothing=0.1), F.cross_entropy(x, y.softmax(1), v.exp())
    F.cross_entropy(t, t.softmax(1), label_smoothing=0.2), F.cross_entropy(x, index, None, None, 1, None, "none", 0.3)
    F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), v), F.binary_cross_entropy(mask.float(), y.sigmoid())
    F.binary_cross_entropy_with_logits(x * 30, y.sigmoid(), v, reduction="sum", pos_weight=v.exp())
    F.smooth_l1_loss(x, y, beta=0.5), F.smooth_l1_loss(x, y, beta=0.0), F.huber_loss(x, y, "none", 0.7)
""")
def test_more_losses(text, form):
    check(text, form)


@programs("""
    F.grid_sample(image, t.view(2, 2, 3, 2), align_corners=False), F.interpolate(image, (9, 4), mode="bicubic")
    F.unfold(image, 2, 1, 1), F.pixel_unshuffle(image[:, :, :6], 2), F.softsign(x), F.cosine_similarity(x, y)
    torch.diff(x), torch.hstack([x, y]), x.tensor_split(3, 1), torch.meshgrid(u, v, indexing="ij"), x.log_softmax(1)
    F.kl_div(x, positive, reduction="sum"), torch.linalg.norm(x, dim=1), torch.xlogy(x, positive), torch.diag(v)
    x.as_strided((2, 2), (1, 5), 1), x.t().as_strided((2, 3), (3, 1)), (x.t() * 2).as_strided((3,), (2,))
    torch.add(x, y, out=torch.empty(3, 4)), torch.empty_strided((3, 4), (4, 1)).copy_(x), torch.norm(x, p="fro")
    F.affine_grid(t[:, :2, :3], [2, 1, 3, 3], False), torch.cat([x, y], out=torch.empty(6, 4))
    x.as_strided((3,), (5,)).mul_(2); x + 1
""")
def test_the_long_tail(text, form):
    check(text, form)
