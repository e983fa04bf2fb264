"""Tensor, expert and data parallelism on two gloo ranks, and the same calls on NCCL."""

import copy

import pytest
import torch
import torch.distributed as dist
from model_support import assert_near
from parallel_cases import CASES, Mixed, Mlp, compare, experts_module, fully_sharded, routing, split
from torch.distributed.tensor.parallel import parallelize_module
from two_ranks import LOOPBACK, run_cases

import narrowgemm as ng


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_cases("parallel_cases", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_process(name, failures):
    assert not failures[name], failures[name]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def mesh_of_one(request, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, LOOPBACK)
    backend = "nccl" if request.param == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh(request.param, (1,))
    dist.destroy_process_group()


def test_one_rank_runs_every_collective(mesh_of_one):
    mesh, device = mesh_of_one, mesh_of_one.device_type
    x, *routes = [each.to(device) for each in (torch.randn(8, 64), *routing(8))]
    for options in ({"weights": "nvfp4"}, {"recipe": "mxfp8"}, {"recipe": "fp8_delayed"}):
        single = Mlp(96, device=device, **options)
        compare(split(single, mesh), single, x)

    for activations in (None, "nvfp4"):
        single = experts_module(4, activations=activations, device=device)
        model = parallelize_module(copy.deepcopy(single), mesh, ng.parallel.ExpertParallel())
        compare(model, single, x, *routes, tolerance=1e-3)

    single = Mixed().to(device)
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    assert_near(replicated(x, *routes), single(x, *routes))
    compare(fully_sharded(copy.deepcopy(single), mesh), single, x, *routes)
