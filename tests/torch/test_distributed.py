"""The back end under DistributedDataParallel and FSDP2. Run as a script, this file is one of the two processes."""

import copy
import datetime
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


def compiled_then_sharded(module, mesh):
    for block in module:
        block.compile(backend="graphweld")
        fully_shard(block, mesh=mesh)
    return fully_shard(module, mesh=mesh)


def sharded_then_compiled(module, mesh):
    for part in (*module, module):
        fully_shard(part, mesh=mesh)
    return torch.compile(module, backend="graphweld")


def work(rank, meeting_place):
    """Each process trains on half of every batch, and must end where one eager process ends on the whole."""
    torch.manual_seed(0)
    module = Network(Network(nn.Linear(6, 20), nn.Tanh()), Network(nn.Linear(20, 4)))
    batches = [(torch.randn(8, 6), torch.randint(4, (8,))) for _ in range(5)]
    train(whole := copy.deepcopy(module), batches)
    patience = datetime.timedelta(minutes=3)
    distributed.init_process_group("gloo", f"file://{meeting_place}", patience, world_size=2, rank=rank)
    halves = [(x[rank::2].clone(), labels[rank::2]) for x, labels in batches]
    warnings.filterwarnings("error", "graphweld leaves")
    for shard in (compiled_then_sharded, sharded_then_compiled):
        torch._dynamo.reset()
        counters.clear()
        train(shard(twin := copy.deepcopy(module), init_device_mesh("cpu", (2,))), halves)
        assert counters["aot_autograd"]["ok"]
        torch.testing.assert_close({name: x.full_tensor() for name, x in twin.state_dict().items()}, whole.state_dict())
    y = train(torch.compile(nn.parallel.DistributedDataParallel(module), backend="graphweld"), halves)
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
