"""Budgets for what a GPU is asked to do, counted and compiled without one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from larm.runtime.estimates import RlMemory, Shape
from larm.sampling.builtin.draw import Draw
from larm.sampling.builtin.runner import PrefillRequest

pytest.importorskip("triton")
from benchmarks import gpu_counts
from benchmarks.fake_gpu import fake_gpu, new_learner, new_policy, recipe
from larm.sampling.builtin.cuda.runner import CudaRunner


def test_a_step_and_a_micro_batch_stay_within_their_budgets():
    counts = gpu_counts.counts("1.5B", lora_rank=0)
    assert 28 * 4 < counts["decode_kernels"] <= 360 and counts["decode_host_syncs"] == 0
    assert 3.1e9 < counts["decode_bytes"] < 6.5e9  # The weights alone are 3.1 GB.
    assert counts["train_host_syncs"] == 0 and counts["train_uploads"] == 1
    assert counts["train_kernels"] < 3000 and counts["train_bytes"] < 220e9


def test_lora_adds_one_product_to_each_of_a_steps():
    kernels = []
    for rank in (0, 16):
        config, source = recipe("miniature", f"lora.rank={rank}")
        with fake_gpu() as record:
            counts = gpu_counts.decode_step(record, new_learner(source, config), config)
        kernels.append(counts["decode_kernels"])
    assert kernels[1] - kernels[0] <= 2 * 4 + 2  # And the rotary tables are rounded to bf16.


def test_the_counts_notice_each_way_to_wait_for_a_gpu():
    with fake_gpu() as record:
        numbers = torch.ones(3)
        for wait in (
            numbers.tolist,
            numbers.sum().item,
            numbers.nonzero,
            lambda: torch.tensor([1]),
        ):
            record.clear()
            wait()
            assert record.host_syncs == 1


def test_steps_of_one_bucket_issue_the_same_operations_on_the_same_shapes():
    config, source = recipe("miniature")
    with fake_gpu() as record, torch.no_grad():
        runner, steps = CudaRunner(new_policy(source, config), torch.float32), []
        runner.open_batch(16, [1000] * 16)
        for prompt, rows in ((3, 9), (500, 7)):
            runner.add([PrefillRequest((1,) * prompt, rows)])
            rows = len(runner._cache.rows)
            runner.advance([1] * rows, np.zeros((2, rows), np.float32), Draw(1.0))
            record.clear()
            (graph,) = runner._graphs.values()
            graph.replay()
            steps.append([*record.kernels])
    assert steps[0] == steps[1] and len(steps[0]) > 20


def test_each_kernel_compiles_for_an_a100_and_an_h100_and_only_a_few_times():
    environment = {name: value for name, value in os.environ.items() if "TRITON" not in name}
    command = [sys.executable, "-m", "benchmarks.gpu_kernels", "--json"]
    output = subprocess.check_output(command, env=environment, text=True)
    results = json.loads(output.splitlines()[-1])
    assert {name: len(kernels) for name, kernels in results.items()} == {"sm_80": 10, "sm_90": 10}
    for figures in (*results["sm_80"].values(), *results["sm_90"].values()):
        assert figures["variants"] <= 3 and figures["shared_bytes"] <= 99 << 10


@pytest.mark.parametrize("lora_rank", [0, 16])
def test_micro_batches_grow_with_the_card_unless_they_are_set(lora_rank):
    def tokens(gib, *settings):
        config, source = recipe("1.5B", f"lora.rank={lora_rank}", *settings)
        shape = Shape.of(source, config.lora, torch.bfloat16)
        return RlMemory(shape, config, 0, gib and gib << 30).micro_batch_tokens()

    assert tokens(None) == tokens(8) == 1024 and tokens(500) == 16384
    assert 1024 < tokens(64) < tokens(79) < 16384
    assert tokens(79, "rl.micro_batch_tokens=300") == 300
