"""Complex tensors, transforms, linear algebra and special functions, against eager PyTorch."""

import pytest
import torch
from torch import fft, linalg, nn, special
from torch.nn import functional

import graphweld as gw
from tests.torch.compiling import Function, archived, assert_close, check_training, compiled, nothing_in_eager

exhaustive = pytest.mark.exhaustive


def exported(function, *inputs, shapes=None):
    return gw.torch.export(Function(function), inputs, shapes and (shapes,))


def spectrogram(x):
    return torch.stft(x, 16, 4, 12, torch.hann_window(12), return_complex=True)


def resynthesis(x):
    z = spectrogram(x)
    return torch.istft(z.abs() ** 0.5 * torch.exp(1j * z.angle()), 16, 4, 12, torch.hann_window(12))


@pytest.mark.parametrize("read", [archived, pytest.param(gw.torch.export, marks=exhaustive)])
def test_a_spectrogram_of_any_length_and_its_inverse(read):
    def function(x):
        return spectrogram(x).abs() ** 2, resynthesis(x)

    graph = read(Function(function), (torch.randn(2, 64),), [({1: torch.export.Dim.DYNAMIC},)])
    for length in (40, 103):
        assert_close(gw.interpret(graph, x := torch.randn(2, length)), function(x))


def test_windows_and_frequencies():
    def function(x):
        kinds = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
        windows = [kind(*options) for kind in (*kinds, torch.kaiser_window) for options in ((1,), (6,), (7, False))]
        return x, *windows, torch.hamming_window(5, True, 0.6, 0.3), fft.fftfreq(5), fft.fftfreq(6, 2), fft.rfftfreq(5)

    assert_close(gw.interpret(archived(Function(function), (x := torch.ones(1),)), x), function(x), 1e-5)


@pytest.mark.parametrize("length", [1200, 1031, pytest.param(600 * 601, marks=exhaustive)])
def test_a_long_transform_is_split_or_convolved(length):
    def function(x):
        return torch.view_as_real(fft.rfft(x)), fft.irfft(fft.fft(x, norm="ortho") * 1j, length)

    x = torch.randn(2, length)
    assert_close(gw.interpret(exported(function, x), x), function(x), 1e-5)


@exhaustive
def test_a_transform_of_any_length():
    def function(x):
        return fft.fftn(x, dim=(0, 1)).real

    model = gw.compile(exported(function, torch.randn(9, 6), shapes=({0: torch.export.Dim.DYNAMIC},)))
    for length in (1, 2, 33, 5000):
        assert_close(model(x := torch.randn(length, 6)), function(x), 1e-5)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.register_buffer("turns", torch.polar(torch.ones(4, 3), torch.randn(4, 3)))

    def forward(self, x):
        pairs = torch.view_as_complex(self.linear(x).reshape(4, 3, 2))
        return torch.view_as_real(pairs * self.turns.conj()).flatten(1)


@pytest.mark.parametrize("read", [gw.torch.export, archived])
def test_a_complex_buffer(read):
    module, x = Rotary(), torch.randn(4, 6)
    assert_close(gw.interpret(read(module, (x,)), x), module(x))


@exhaustive
def test_complex_tensors_cross_to_the_backward_pass():
    check_training(Rotary(), torch.randn(4, 6))
    check_training(Function(resynthesis), torch.randn(2, 64))


def test_complex_arithmetic_and_writes():
    def function(x, y):
        z, w = torch.view_as_complex(x := x.clone()), torch.complex(y, y.cos())
        z[1:] *= 2 - 1j
        filled = torch.zeros(3, 5, dtype=torch.complex64)
        filled[:, :2] = torch.einsum("ab,cb->ac", z, w[:2])
        results = z / w, 1 - z, y / z, z @ w.T, torch.cat([z, y]), z.log(), z**2, z**0.3, z.sin(), z.cos(), z.sum(0)
        results += filled, functional.pad(z, (1, 0), value=2.0), torch.where(y > 0, z, 3), y.to(torch.complex64)
        return x, *map(torch.view_as_real, results)

    inputs = torch.randn(3, 4, 2), torch.randn(3, 4)
    assert_close(gw.interpret(exported(function, *inputs), *inputs), function(*inputs))


@pytest.mark.parametrize("view", [lambda z: torch.view_as_real(z), lambda z: z.real.view(torch.int32)])
def test_a_write_through_a_view_as_another_type_is_refused(view):
    def function(x):
        view(z := torch.complex(x, x)).zero_()
        return z.abs()

    with pytest.raises(gw.UnsupportedError, match="another type"):
        exported(function, torch.randn(3))


def test_overlapping_windows_by_strides():
    def function(x):
        y = (x * 2).transpose(0, 1)
        return y.as_strided((4, 3, 2), (1, 4, 4)), (x + 1).as_strided((2, 2), (1, 3), 5)

    x = torch.randn(4, 4)
    assert_close(gw.interpret(exported(function, x), x), function(x))
    with pytest.raises(gw.UnsupportedError, match="as_strided"):
        exported(lambda x: (x * 2)[1:].as_strided((2,), (1,), 0), x)


def test_views_as_other_types():
    def function(x, raw):
        narrower = x.view(torch.int32) >> 3, x.view(torch.uint8), x.view(torch.int16), x.half().view(torch.int8)
        return *narrower, x.view(torch.int64), raw.view(torch.int32), (raw & 63).view(torch.float32)

    inputs = torch.randn(3, 4), torch.randint(256, (2, 8), dtype=torch.uint8)
    assert_close(gw.compile(exported(function, *inputs))(*inputs), function(*inputs), 0)


@pytest.mark.parametrize("shape", [(2, 5, 5), pytest.param((37, 37), marks=exhaustive)])
def test_linear_algebra_in_float64(shape):
    def function(a):
        square, wide = a @ a.mT, a[..., :3, :]
        factors = *linalg.lu(a), *linalg.qr(wide), linalg.cholesky(square), linalg.svdvals(wide), linalg.eigvalsh(a)
        return *factors, a.inverse(), a.det(), linalg.solve(a, square), linalg.pinv(wide.mT @ wide), a.matrix_exp()

    a = torch.randn(shape, dtype=torch.float64)
    assert_close(gw.interpret(exported(function, a), a), function(a), 1e-9)


@exhaustive
def test_matrices_of_any_size():
    def function(a):
        return linalg.inv(a), linalg.slogdet(a)[1], linalg.svdvals(a), linalg.pinv(a)

    size = torch.export.Dim("size")
    model = gw.compile(exported(function, torch.randn(4, 4).double(), shapes=({0: size, 1: size},)))
    for n in (1, 2, 7):
        assert_close(model(a := torch.randn(n, n).double()), function(a), 1e-9)


@exhaustive
def test_a_singular_matrix_raises_as_in_eager_and_a_large_one_is_left_to_it():
    with nothing_in_eager(), pytest.raises(linalg.LinAlgError, match="singular"):
        compiled(lambda a: linalg.inv(a))(torch.ones(3, 3))
    with pytest.warns(UserWarning, match="faster"):
        assert_close(compiled(lambda a: linalg.inv(a * 2))(torch.eye(100)), torch.eye(100) / 2)


def test_special_functions_in_float64():
    def function(x, p):
        gammas = x.lgamma(), x.digamma(), x.polygamma(2), special.zeta(x.abs() + 1, p)
        bessels = x.i0(), special.i1(x), special.i0e(x), special.i1e(x)
        return *gammas, *bessels, special.erfcx(x), special.log_ndtr(x), p.erfinv(), special.ndtri(p)

    x = torch.tensor([-45.3, -7.5, -0.3, 0, 1e-9, 0.4, 1, 2.5, 5.9, 6.1, 11, 39, 41, 600], dtype=torch.float64)
    p = torch.tensor([0, 1e-300, 1e-20, 1e-5, 0.009, 0.02, 0.3, 0.499, 0.5, 0.7, 0.999, 1 - 1e-15, 1, 2], dtype=x.dtype)
    for ours, theirs in zip(gw.compile(exported(function, x, p))(x, p), function(x, p), strict=True):
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=1e-11, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing(mode):
    def function(x):
        options = {"size": (4, 17)}, {"scale_factor": 0.6}, {"size": (1, 5), "align_corners": True}
        options += {"scale_factor": 1.05}, {"size": (13, 4), "align_corners": True}
        return [functional.interpolate(x, mode=mode, antialias=True, **each) for each in options]

    x = torch.randn(1, 2, 11, 9)
    assert_close(gw.interpret(exported(function, x), x), function(x))


def test_a_refusal_lists_every_unknown_operation():
    with pytest.raises(gw.UnsupportedError, match=r"special_airy_ai \(node .*special_bessel_y0 \(node "):
        exported(lambda x: special.bessel_y0(special.airy_ai(x) + 1), torch.ones(3))
