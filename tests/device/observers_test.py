"""Whatever observes the dispatcher sees the user's ops, and none that the backend calls to serve them."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import torch_tpu  # noqa: F401
from tests.support.process import run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")


def program(x):
    """It has ops of each kind: rules, a decomposition and kernels."""
    y = F.conv_transpose2d(F.softplus(F.conv2d(x, x[:, :, :2, :2])), x)
    return (
        F.conv1d(y[0], y[0], padding=1)[..., :3] + torch.arange(3, device=x.device) + 0 * torch.rand_like(y[0, 0, 0, 0])
    )


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def logged(x):
    with Log() as log:
        program(x)
    return log.ops


def traced(x):
    return [node.kind() for node in torch.jit.trace(program, x, check_trace=False).graph.nodes()]


@pytest.mark.parametrize(
    ("observe", "size"), [(traced, 5), (logged, 6), (lambda x: [n.target for n in make_fx(program)(x).graph.nodes], 7)]
)
def test_an_observer_sees_what_it_sees_on_the_cpu(observe, size):
    x = torch.randn(2, 2, size, size)
    first, again = observe(x.to("tpu")), observe(x.to("tpu"))
    assert first == again == observe(x)


def test_a_trace_follows_its_input():
    example, other = torch.randn(2, 2, 2, 4, 4)
    trace = torch.jit.trace(program, example.to("tpu"), check_trace=False)
    torch.testing.assert_close(trace(other.to("tpu")).cpu(), program(other), atol=1e-2, rtol=1e-4)


def test_the_profiler_lists_the_same_ops_for_new_and_known_shapes():
    x = torch.randn(2, 2, 8, 8).to("tpu")
    counts = []
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            program(x)
        counts.append(collections.Counter(event.name for event in profile.events()))
    assert counts[0] == counts[1]
    assert (counts[0]["aten::convolution"], counts[0]["aten::uniform_"], counts[0]["aten::exp"]) == (3, 1, 0)
    assert all(name.startswith("aten::") for name in counts[0])


def test_the_profiler_shows_the_launch_that_an_op_causes_and_not_how_it_reads():
    x = torch.arange(3).to("tpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x.nonzero().sum().item()
    names = [event.name for event in profile.events()]
    assert (names.count("tpu::copy_to_host"), names.count("aten::item")) == (2, 1)


def flops(function, *tensors):
    """Of the forward pass, and of the backward pass."""
    with FlopCounterMode(display=False) as counter:
        out = function(*tensors)
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("backend", [SDPBackend.OVERRIDEABLE, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_flops_of_attention(backend, key_heads):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True)

    shapes = (2, 4, 8, 16), (2, key_heads, 12, 16), (2, key_heads, 12, 16)
    with sdpa_kernel(SDPBackend.MATH):
        forward, backward = flops(attend, *(torch.ones(shape, requires_grad=True) for shape in shapes))
    with sdpa_kernel(backend):
        fused = flops(attend, *(torch.ones(shape, device="tpu", requires_grad=True) for shape in shapes))
    assert fused == (forward, backward + forward // 2)  # A fused backward pass computes the scores again.


def test_flops_of_convolutions():
    on_cpu, on_tpu = (flops(program, torch.ones(2, 2, 4, 4, device=d, requires_grad=True)) for d in ("cpu", "tpu"))
    assert on_tpu == on_cpu and all(on_cpu)


def test_a_flop_counter_may_be_made_before_the_device_is_used():
    run_script("""
        import torch, torch_tpu
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            x = torch.ones(1, 1, 2, 2, device="tpu")
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
        assert counter.get_total_flops() == 32
    """)
