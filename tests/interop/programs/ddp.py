"""Data-parallel training as PyTorch's tutorial has it. Each process reports what it saw."""

import json
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()

report = {
    "rank": dist.get_rank(),
    "world_size": dist.get_world_size(),
    "local_rank": int(os.environ["LOCAL_RANK"]),
    "threads": torch.get_num_threads(),
    "weights": model.module.weight.flatten().tolist(),
}
os.write(1, json.dumps(report).encode() + b"\n")
dist.destroy_process_group()
