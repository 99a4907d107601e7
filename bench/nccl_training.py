"""One rank of the PyTorch jobs of bench/nccl.rb. It reports in lines of JSON.

It uses PyTorch's "nccl" backend as any program does, and knows nothing of which library is behind that.
"""
import json
import os
import signal
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WORDS, TOKENS, ROWS_A_RANK = 1000, 64, 4


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        torch.manual_seed(1)
        self.words = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, WORDS)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each word's successor in the vocabulary."""
        hidden = self.words(rows)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), ((rows + 1) % WORDS).flatten())


def report(**fields: object) -> None:
    os.write(1, (json.dumps(fields) + "\n").encode())


def batch(step: int) -> torch.Tensor:
    """The rows of all ranks."""
    return torch.randint(WORDS, (RANKS * ROWS_A_RANK, TOKENS), generator=torch.Generator().manual_seed(step)).cuda()


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(rows)
    loss.backward()
    optimizer.step()
    return loss.detach()


def losses(model: nn.Module, is_alone: bool = False) -> torch.Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    batches = (batch(step) if is_alone else batch(step).chunk(RANKS)[RANK] for step in range(30))
    found = torch.stack([take_step(model, optimizer, rows) for rows in batches])
    if not is_alone:
        dist.all_reduce(found, dist.ReduceOp.AVG)
    return found


def follow() -> None:
    alone = losses(Transformer(128, 2).cuda(), is_alone=True)
    replicated = losses(DistributedDataParallel(Transformer(128, 2).cuda()))
    model = Transformer(128, 2).cuda()
    mesh = dist.init_device_mesh("cuda", (RANKS,))
    for part in [*model.layers, model]:
        fully_shard(part, mesh=mesh)
    ddp, fsdp2 = ((found - alone).abs().max().item() for found in (replicated, losses(model)))
    if RANK == 0:
        report(ddp=ddp, fsdp2=fsdp2, first_loss=alone[0].item(), last_loss=alone[-1].item())


def time_steps() -> None:
    model = DistributedDataParallel(Transformer(768, 6).cuda())
    optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), batch(0).chunk(RANKS)[RANK]
    times = []
    for _ in range(12):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            take_step(model, optimizer, rows)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 100)
    if RANK == 0:
        report(ms=round(statistics.median(times[2:]), 2), least=round(min(times), 2))


def fail(kills: bool) -> None:
    """Goes on summing until that raises. In the fourth turn rank 1 is killed, or has a longer tensor."""
    try:
        for turn in range(1000):
            is_odd_one = turn == 3 and RANK == 1
            if turn == 3:
                start = time.perf_counter()
            if is_odd_one and kills:
                os.kill(os.getpid(), signal.SIGKILL)
            tensor = torch.ones(2000 if is_odd_one else 1000, device="cuda")
            dist.all_reduce(tensor)
            torch.cuda.synchronize()
    except dist.DistBackendError as error:
        report(seconds=time.perf_counter() - start, message=str(error))
        os._exit(1)


torch.cuda.set_device(0)
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
{"follow": follow, "time": time_steps, "disagree": lambda: fail(False), "kill": lambda: fail(True)}[sys.argv[1]]()
dist.destroy_process_group()
