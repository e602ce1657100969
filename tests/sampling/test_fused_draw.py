"""The GPU's draw, in Triton's interpreter or on a GPU, against the distribution's definition."""

import os

import pytest
import torch

from larm.common.errors import LarmError
from larm.sampling.builtin.draw import Draw

fused = pytest.importorskip("larm.sampling.builtin.cuda.fused_draw")
ON_A_GPU = bool(os.environ.get("LARM_TEST_GPU"))
DEVICE = torch.device("cuda" if ON_A_GPU else "cpu")
LARGEST_UNIFORM = 1 - 2**-24


@pytest.fixture(autouse=True)
def small_blocks(request, monkeypatch):
    if not ON_A_GPU:
        request.getfixturevalue("kernels_on_a_cpu")
    monkeypatch.setattr(fused, "_WORDS_A_BLOCK", 32)


def drawn(temperature, logits, uniforms):
    logits, uniforms = logits.to(DEVICE), torch.as_tensor(uniforms).to(DEVICE)
    token_ids, logprobs, _ = fused.next_tokens(Draw(temperature), logits, logits, uniforms)
    return token_ids.cpu(), logprobs.cpu()


@pytest.mark.parametrize("words", [5, 32, 150])
@pytest.mark.parametrize("temperature", [0.3, 1])
def test_each_number_falls_in_its_words_share_of_the_distribution(words, temperature):
    torch.manual_seed(words)
    logits, uniforms = (3 * torch.randn(12, words + 3))[:, :words], torch.rand(12)
    tokens, logprobs = drawn(temperature, logits, uniforms)
    shares = (logits.double() / temperature).softmax(dim=1)
    end, share = shares.cumsum(dim=1).gather(1, tokens), shares.gather(1, tokens)
    point = 1 - uniforms[:, None]
    assert ((end - share - 1e-6 < point) & (point < end + 1e-6)).all()
    torch.testing.assert_close(logprobs.double(), share.log(), atol=1e-5, rtol=0)


def test_an_impossible_word_is_not_drawn_at_either_end():
    logits = torch.full((2, 150), -torch.inf)
    logits[:, 40:100] = torch.linspace(0, 1, 60)
    assert drawn(1, logits, [LARGEST_UNIFORM, 0.0])[0].flatten().tolist() == [40, 99]


def test_a_greedy_draw_takes_the_first_of_the_likeliest_words():
    logits = torch.zeros(3, 150)
    logits[1, [70, 71, 140]], logits[2, 149] = 2, 1
    tokens, logprobs = drawn(0, logits, [0.5] * 3)
    assert tokens.flatten().tolist() == [0, 70, 149]
    torch.testing.assert_close(logprobs, logits.log_softmax(dim=1).gather(1, tokens))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_logit_that_is_no_number_shows_in_the_logprob_of_a_real_word(temperature):
    logits = torch.zeros(3, 150)
    logits[0], logits[1, 77], logits[2, 3] = torch.nan, torch.nan, torch.inf
    tokens, logprobs = drawn(temperature, logits, [0.5] * 3)
    assert logprobs.isnan().all() and ((tokens >= 0) & (tokens < 150)).all()


def test_the_check_at_the_start_notices_a_draw_that_ignores_its_numbers(monkeypatch):
    fused.check(150, torch.float32, DEVICE)
    monkeypatch.setattr(fused, "next_tokens", lambda draw, *inputs: Draw(0)(*inputs))
    with pytest.raises(LarmError, match="choose other words"):
        fused.check(150, torch.float32, DEVICE)
