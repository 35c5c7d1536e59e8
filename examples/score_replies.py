"""Scores replies with PyTorch, and keeps each score with the whole graph that computed it."""

import torch


class Scorer:
    def __init__(self) -> None:
        self.model = torch.nn.TransformerEncoderLayer(d_model=64, nhead=4, dim_feedforward=128)
        self.scores: list[torch.Tensor] = []

    def score(self, reply: torch.Tensor) -> None:
        self.scores.append(self.model(reply).mean())


scorer = Scorer()
for _ in range(1500):
    scorer.score(torch.randn(16, 64))
