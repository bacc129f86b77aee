import tempfile
from dataclasses import dataclass

import task
import torch
from torch.utils.checkpoint import checkpoint


@dataclass
class Config:
    device: str = "cuda"
    rate: float = 0.1


def build(config):
    model = task.network().to(config.device)
    return model, torch.optim.SGD(model.parameters(), lr=config.rate, momentum=0.9)


def forward(model, x):
    return model(x * torch.ones(1, device="cuda"))  # The backward pass runs this again, on a thread of its own.


config = Config()
model, optimizer = build(config)
for step, (x, y) in enumerate(task.loader()):
    loss = torch.nn.functional.cross_entropy(checkpoint(forward, model, x.cuda(), use_reentrant=False), y.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    task.log(loss.item())
    with tempfile.NamedTemporaryFile() as file:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.cuda.get_rng_state()}
        torch.save(state, file.name)
        if step % 3 == 0:
            state = torch.load(file.name, map_location="cuda")
        elif step % 3 == 1:
            state = torch.load(file.name, map_location={"cuda:0": f"cuda:{torch.cuda.current_device()}"})
        else:
            state = torch.load(file.name, map_location=lambda storage, _: storage.cuda(0))
    assert state["model"]["0.weight"].is_cuda
    model, optimizer = build(config)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.cuda.set_rng_state(state["rng"].cpu())
task.log_device(model)
