from concurrent.futures import ThreadPoolExecutor

import task
import torch


def prefetch(batch):
    with torch.cuda.stream(side):
        return [tensor.to("cuda", non_blocking=True) for tensor in batch]


model = task.network().to("cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
side = torch.cuda.Stream(device="cuda")
noise = torch.rand(2, device="cuda", generator=torch.Generator(device="cuda").manual_seed(0))
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
torch.cuda.reset_peak_memory_stats()
start.record()
with ThreadPoolExecutor(1) as pool:
    for x, y in pool.map(prefetch, task.loader()):
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.nvtx.range("step"):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        task.log(loss.item())
end.record()
torch.cuda.synchronize("cuda")
assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() > 0
print(f"{torch.cuda.get_device_name(0)}: {torch.cuda.memory_reserved()} bytes reserved by cuda")
task.log_device(model)
