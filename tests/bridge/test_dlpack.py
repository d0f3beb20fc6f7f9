import gc

import cupy
import pytest
import torch
from support import held_gpu_bytes

import bridge
import models

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool]


def test_only_gpu_memory_is_viewed():
    with pytest.raises(ValueError, match="CUDA tensor"):
        bridge.to_cupy(torch.ones(3))
    with pytest.raises(TypeError, match="torch tensor"):
        bridge.to_cupy([1.0])
    with pytest.raises(TypeError, match="CuPy array"):
        bridge.to_torch(torch.ones(3).numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x[:1].expand(3, 6),
        lambda x: x[1, 1],
    ],
)
def test_round_trip_keeps_address_strides_and_dtype(dtype, view):
    tensor = view(torch.randn(4, 6, device="cuda").to(dtype))
    array = bridge.to_cupy(tensor)
    assert array.data.ptr == tensor.data_ptr()
    assert array.strides == tuple(stride * tensor.itemsize for stride in tensor.stride())
    assert f"torch.{array.dtype.name}" == str(dtype)
    back = bridge.to_torch(array)
    assert (back.data_ptr(), back.stride(), back.dtype) == (array.data.ptr, tensor.stride(), dtype)
    assert torch.equal(back, tensor)


@pytest.mark.gpu
def test_empty_tensors():
    assert bridge.to_torch(bridge.to_cupy(torch.ones(3, 0, device="cuda"))).shape == (3, 0)


@pytest.mark.gpu
def test_a_parameter_is_viewed_in_place():
    parameter = torch.nn.Parameter(torch.ones(4, device="cuda"))
    bridge.to_cupy(parameter).fill(5)
    assert parameter.tolist() == [5] * 4


@pytest.mark.gpu
def test_a_view_keeps_its_memory_alive_and_then_frees_it():
    gc.collect()
    before = held_gpu_bytes()
    array = bridge.to_cupy(torch.full((1024,), 7.0, device="cuda"))
    assert held_gpu_bytes() == before + 4096
    del array
    assert held_gpu_bytes() == before

    pool = cupy.get_default_memory_pool()
    before = pool.used_bytes()
    tensor = bridge.to_torch(cupy.empty(1024, "float32"))
    assert pool.used_bytes() == before + 4096
    del tensor
    assert pool.used_bytes() == before


@pytest.mark.gpu
def test_views_that_would_have_wrong_values_are_refused():
    with pytest.raises(ValueError, match="resolve_neg"):
        bridge.to_cupy(torch.randn(3, dtype=torch.complex64, device="cuda").conj().imag)
    with pytest.raises(ValueError, match="negative"):
        bridge.to_torch(cupy.empty(4)[::-1])


@pytest.mark.gpu
def test_torch_stream_orders_cupy_after_torch_and_is_captured():
    x = torch.zeros(32, device="cuda")
    array = bridge.to_cupy(x)
    array += 1
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()), bridge.torch_stream():
        assert cupy.cuda.get_current_stream().ptr == side.cuda_stream
        torch.cuda._sleep(100_000_000)
        x.fill_(3)
        array += 1
        assert x.tolist() == [4] * 32
    with bridge.torch_stream():
        assert cupy.cuda.get_current_stream().ptr == 0

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), bridge.torch_stream():
        view = bridge.to_cupy(x)
        view += 1
        bridge.to_torch(view).mul_(2)
    graph.replay()
    assert x.tolist() == [10] * 32


@pytest.mark.gpu
def test_converting_and_launching_in_a_loop_leaks_nothing():
    flow, used = models.PlanarFlow(32, 8).cuda(), []
    gc.collect()
    pool_before = cupy.get_default_memory_pool().total_bytes()
    for _ in range(200):
        z = bridge.to_torch(bridge.to_cupy(torch.randn(512, 32, device="cuda")))
        flow(z)[1].sum().backward()
        used.append(held_gpu_bytes())
    assert len(set(used[1:])) == 1
    assert cupy.get_default_memory_pool().total_bytes() == pool_before
