import io

import task
import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr


def _mp_fn(index, rate):
    device = xm.xla_device()
    model = task.network().to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    loader = pl.MpDeviceLoader(task.loader(xr.global_ordinal(), xr.world_size()), device)
    assert len(loader) == task.STEPS
    for x, y in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        xm.optimizer_step(optimizer)
        mean = xm.all_reduce(xm.REDUCE_SUM, loss, scale=1 / xr.world_size()).item()
        if xm.is_master_ordinal():
            task.log(mean)
    assert xm.mesh_reduce("indices", index, sorted) == list(range(xr.world_size()))
    xm.save(model.state_dict(), saved := io.BytesIO())
    assert bool(saved.tell()) == (index == 0)
    xm.rendezvous("done")
    if index == 0:
        task.log_device(model)


if __name__ == "__main__":
    xmp.spawn(_mp_fn, args=(0.1,), start_method="fork")
