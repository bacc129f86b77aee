import task
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

device = xm.xla_device()
torch_xla.manual_seed(0)
model = task.network().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for x, y in task.loader():
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to("xla"))
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
    xm.add_step_closure(task.log, args=(loss.detach(),))
    xm.mark_step()
xm.wait_device_ops()
xm.master_print(met.short_metrics_report())
task.log_device(model)
