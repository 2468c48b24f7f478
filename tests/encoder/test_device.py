import os

import click
import pytest
import torch
from click.testing import CliRunner

from tda.cli import options
from tda.cli.command import Command
from tda.encoder.device import count_usable_gpus, select_device, use_device
from tda.errors import TdaError
from tda.pipeline.executor import cluster
from tda.pipeline.options import ResourceSettings

OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")


@pytest.fixture
def simulate_gpu(monkeypatch):
    def patch_torch(capability, architectures=("sm_75", "sm_80", "sm_90a", "compute_100")):
        def get_capability(_device):
            if isinstance(capability, Exception):
                raise capability
            return capability

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    count_usable_gpus.cache_clear()
    yield patch_torch
    count_usable_gpus.cache_clear()


@pytest.mark.parametrize(("capability", "reason"), [((7, 0), "compute capability 7.0"), (OLD_DRIVER, "too old")])
def test_unusable_gpu_selects_cpu_unless_requested(simulate_gpu, caplog, capability, reason):
    simulate_gpu(capability)
    assert (select_device().type, select_device().type, count_usable_gpus()) == ("cpu", "cpu", 0)
    [message] = caplog.messages
    assert reason in message
    with use_device("cuda"), pytest.raises(TdaError, match=reason):
        select_device()


@pytest.mark.parametrize(("capability", "expected_gpu_count"), [((7, 0), 0), (OLD_DRIVER, 0), ((8, 0), 2)])
def test_embedded_ray_is_offered_only_usable_gpus(simulate_gpu, monkeypatch, capability, expected_gpu_count):
    simulate_gpu(capability)
    gpu_counts = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(cluster, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(cluster, "_init_ray", lambda *_, num_gpus, **_options: gpu_counts.append(num_gpus))
    cluster._start_embedded(ResourceSettings())
    assert gpu_counts == [expected_gpu_count]


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 0)])
def test_supported_gpu_is_selected(simulate_gpu, capability):
    simulate_gpu(capability)
    assert (select_device().type, count_usable_gpus()) == ("cuda", 2)


def test_device_option_applies_only_during_its_command(simulate_gpu):
    simulate_gpu((8, 0))
    command = click.command("show", cls=Command)(options.DEVICE(lambda: print(select_device())))
    for arguments, expected in ((["--device", "cpu"], "cpu"), (["--device", "cuda:1"], "cuda:1"), ([], "cuda")):
        assert CliRunner().invoke(command, arguments).output == f"{expected}\n"
    assert CliRunner().invoke(command, ["--device", "gpu"]).exit_code == 2
