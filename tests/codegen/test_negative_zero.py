"""ptxas takes -0.0 for 0.0 where `selp.f32` chooses between it and 1 or -1, so no kernel may have that."""

import re

from cuda.bindings import nvrtc

import egfuse as eg


def chosen(test, a, b, dtype):
    return eg.astype(eg.where(test, eg.full_like(test, a, dtype=dtype), b), eg.float32)


def signed_zeros():
    fusion = eg.Fusion()
    x = fusion.input((64,), eg.float32)
    fusion.output(-eg.astype(x > 0, eg.float32))
    for limit, dtype in enumerate([eg.float32, eg.float64, eg.bfloat16, eg.float16]):
        fusion.output(chosen(x > limit + 0.1, 1.0, -0.0, dtype))
        fusion.output(chosen(x > limit + 0.2, -0.0, -1.0, dtype))
        fusion.output(-chosen(x > limit + 0.3, 1.0, 0.0, dtype))
        fusion.output(-(chosen(x > limit + 0.4, 2.0, 1.0, dtype) - 1))
    return fusion


def ptx_of(source):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [b"--gpu-architecture=compute_90", b"--fmad=false"])
    nvrtc.nvrtcGetPTX(program, ptx := bytes(nvrtc.nvrtcGetPTXSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


def test_no_float_is_selected_from_a_negative_zero():
    texts = [ptx_of(kernel.source) for kernel in eg.compile(signed_zeros(), target="sm_90", emit="cuda").kernels]
    texts += [kernel.binary.image.decode() for kernel in eg.compile(signed_zeros(), target="sm_90", emit="ptx").kernels]
    assert all("selp." in text for text in texts)
    assert not re.findall(r"selp\.f32.*0f80000000.*", "".join(texts))
