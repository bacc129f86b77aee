import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tpu  # noqa: F401


def test_threads_compute_on_a_tensor_that_is_still_pending(eager_mode):
    shared = torch.ones(4).to("tpu") * 3

    def work(start):
        x = (shared * float(start)).requires_grad_()
        for _ in range(3):
            (x * shared).sum().backward()
            assert x[0].item() == 3 * start
        return x.grad + x

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    assert [result[0].item() for result in results] == [9 + 3 * start for start in range(8)]


def test_writes_to_different_rows_from_different_threads_all_land():
    table = torch.zeros(4, 3).to("tpu")

    def work(row):
        for _ in range(25):
            table[row].add_(1.0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert table.tolist() == [[25] * 3] * 4


def test_threads_that_take_turns_reuse_the_programs_that_each_needs_alone():
    models = [torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh()).to("tpu") for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    batch = torch.ones(3, 5).to("tpu")

    def phases(i):
        """A step, with a pause wherever the other thread may get in."""
        while True:
            yield optimizers[i].zero_grad()
            yield (hidden := models[i](batch))
            yield (loss := hidden.square().mean())
            yield loss.backward()
            yield optimizers[i].step()
            yield loss.item()

    steps, chooser = [phases(0), phases(1)], random.Random(0)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads = first, second
        for i in [0] * 18 + [1] * 18:
            threads[i].submit(next, steps[i]).result()
        before = torch.tpu.metrics()["compiles"]
        for i in chooser.choices(range(2), k=150):
            threads[i].submit(next, steps[i]).result()
    assert torch.tpu.metrics()["compiles"] == before


def test_a_fault_is_raised_to_its_own_thread_and_for_its_own_device():
    def bad():
        return torch.ones(3).to("tpu")[torch.tensor([7]).to("tpu")]

    with ThreadPoolExecutor(1) as other:
        spoilt = other.submit(bad).result()
        assert (torch.ones(1).to("tpu") + 1).item() == 2
        assert other.submit(lambda: (torch.ones(1).to("tpu:1") + 1).item()).result() == 2
        with pytest.raises(IndexError):
            other.submit(torch.tpu.synchronize).result()
    torch.tpu.synchronize()
    with pytest.raises(IndexError):
        spoilt.cpu()
