import task
import torch
from torch.cuda.amp import GradScaler, autocast

DEVICE = "cuda:0"

model = task.network().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
scaler = GradScaler(init_scale=256.0)
for x, y in task.loader():
    with autocast(dtype=torch.float16):
        logits = model(x.to(DEVICE))
        loss = torch.nn.functional.cross_entropy(logits, y.to(DEVICE))
    assert logits.dtype == torch.float16 and scaler.get_scale() == 256
    optimizer.zero_grad(set_to_none=True)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    task.log(loss.item())
task.log_device(model)
