import task
import torch as th
from torch import cuda, nn

assert cuda.is_available() and cuda.device_count() >= 1
cuda.set_device(0)

model = task.network()
model.cuda()
criterion = nn.CrossEntropyLoss(weight=th.cuda.FloatTensor([1, 1, 1, 1])).cuda(0)
optimizer = th.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for images, labels in task.loader():
    images, labels = images.cuda(cuda.current_device(), non_blocking=True), labels.type(th.cuda.LongTensor)
    assert images.is_cuda
    loss = criterion(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    task.log(loss.data)
cuda.empty_cache()
task.log_device(model)
