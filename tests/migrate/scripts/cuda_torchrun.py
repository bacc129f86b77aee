import os

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device(f"cuda:{local_rank}")
torch.cuda.set_device(device)
dist.init_process_group(backend="nccl", device_id=device)

model = DDP(task.network().to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for x, y in task.loader(dist.get_rank(), dist.get_world_size()):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x.cuda(local_rank)), y.to(local_rank))
    loss.backward()
    optimizer.step()
    dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        task.log(mean.item())
if dist.get_rank() == 0:
    task.log_device(model)
dist.destroy_process_group()
