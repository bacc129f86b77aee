import tempfile

import task
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

BACKEND = "nccl" if dist.is_nccl_available() else "gloo"


def worker(gpu, world_size, folder):
    torch.cuda.set_device(gpu)
    dist.init_process_group(BACKEND, init_method=f"file://{folder}/store", rank=gpu, world_size=world_size)
    model = torch.nn.parallel.DistributedDataParallel(task.network().cuda(gpu), device_ids=[gpu])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in task.loader(gpu, world_size):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda())
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        total = total.item()
        if gpu == 0:
            task.log(total / world_size)
    if gpu == 0:
        task.log_device(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(worker, args=(torch.cuda.device_count(), folder), nprocs=torch.cuda.device_count())
