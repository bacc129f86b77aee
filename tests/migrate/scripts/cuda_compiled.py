from contextlib import nullcontext

import task
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
device_type = "cuda" if "cuda" in device else "cpu"
dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
context = nullcontext() if device_type == "cpu" else torch.amp.autocast(device_type=device_type, dtype=dtype)
scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)

model = task.network().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=device_type == "cuda")


@torch.compile(fullgraph=True)
def compute_loss(x, y):
    return torch.nn.functional.cross_entropy(model(x) + torch.zeros(4, device="cuda"), y)


for x, y in task.loader():
    with context:
        loss = compute_loss(x.pin_memory().to(device, non_blocking=True), y.to(device))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    task.log(loss.item())
task.log_device(model)
