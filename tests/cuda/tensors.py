"""An unmodified PyTorch program on a GPU, with the mistake that its argument names."""

import random
import sys
import time

import torch
from torch import nn

SECONDS = 14


class Trainer:
    def __init__(self):
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.model = nn.TransformerEncoder(layer, 2).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.losses = []

    def train(self, batch):
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def validate(self, batch):
        loss = self.model(batch).square().mean()  # graph
        self.losses.append(loss if mistake == "graph" else loss.item())
        if mistake != "graph":
            self.losses.clear()


mistake, trainer, outputs = sys.argv[1], Trainer(), []

if mistake == "profile":
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        torch.empty(1 << 20, device="cuda")
    assert max(event.device_memory_usage for event in profile.events()) == 4 << 20

start = None
while start is None or time.monotonic() - start < SECONDS:
    # Ever longer batches at first leave the allocator with a reserve that it never needs again.
    is_growing = mistake == "reserve" and start is not None and time.monotonic() - start < SECONDS / 4
    length = 64 + int(400 * (time.monotonic() - start)) if is_growing else random.choice([16, 32, 64])
    batch = torch.randn(4, length, 256, device="cuda")
    trainer.train(batch)
    trainer.validate(batch)
    if mistake == "outputs":
        outputs.append(batch.mean(0))  # outputs
    start = start or time.monotonic()
    time.sleep(0.02)
