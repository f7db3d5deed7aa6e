"""The back end under DistributedDataParallel. Run as a script, this file is one of the two processes."""

import copy
import datetime
import os
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F


class Network(nn.Sequential):
    def forward(self, x):  # inside the wrapper, Dynamo passes over PyTorch's own modules
        return super().forward(x)


def train(module, batches):
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for x, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(y := module(x), labels).backward()
        optimizer.step()
    return y


def work(rank, meeting_place):
    """Each process trains on half of every batch, and must end where one eager process ends on the whole."""
    torch.manual_seed(0)
    module = Network(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 4))
    batches = [(torch.randn(8, 6), torch.randint(4, (8,))) for _ in range(5)]
    train(whole := copy.deepcopy(module), batches)
    patience = datetime.timedelta(minutes=3)
    distributed.init_process_group("gloo", f"file://{meeting_place}", patience, world_size=2, rank=rank)
    compiled = torch.compile(nn.parallel.DistributedDataParallel(module), backend="graphweld")
    y = train(compiled, [(x[rank::2].clone(), labels[rank::2]) for x, labels in batches])
    distributed.destroy_process_group()
    assert "Compiled" in y.grad_fn.name()
    torch.testing.assert_close(module.state_dict(), whole.state_dict())


@pytest.mark.exhaustive
def test_two_processes_train_as_one(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "meeting"] for rank in range(2)]
    processes = [subprocess.Popen(command, env=os.environ | loopback) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
