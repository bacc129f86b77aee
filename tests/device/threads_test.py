from concurrent.futures import ThreadPoolExecutor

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
