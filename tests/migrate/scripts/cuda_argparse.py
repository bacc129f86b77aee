import argparse

import task
import torch
import torch.nn.functional as F

parser = argparse.ArgumentParser(description="Trains on cuda if it can")
parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"], help="cpu or cuda")
parser.add_argument("--no-cuda", action="store_true")
args = parser.parse_args()
use_cuda = not args.no_cuda and torch.cuda.is_available()
device = torch.device(args.device if use_cuda else "cpu")
if device.type != "cuda":
    raise SystemExit("cuda was not found")
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True

model = task.network().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for data, target in task.loader(pin_memory=use_cuda):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(data.to(device, non_blocking=True)), target.to(device))
    loss.backward()
    optimizer.step()
    task.log(loss.item())
task.log_device(model)
