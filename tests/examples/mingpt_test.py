import torch

from examples.mingpt.model import GPT, Config
from examples.mingpt.text import language_reference
from examples.mingpt.train import sample, tokenize, train

STEPS = 20
TOKENS, VOCABULARY = tokenize(language_reference())


def new_model(device):
    torch.manual_seed(0)
    return GPT(Config(len(VOCABULARY), dropout=0.0)).to(device)


def test_training_matches_the_cpu_and_stops_compiling():
    expected = list(train(new_model("cpu"), TOKENS, STEPS, "cpu"))

    before = torch.tpu.metrics()
    losses, metrics = [], []
    for loss in train(new_model("tpu"), TOKENS, STEPS, "tpu"):
        losses.append(loss)
        metrics.append(torch.tpu.metrics())

    assert expected[-1] < expected[0] - 1
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=0)
    assert metrics[-1]["executions"] >= before["executions"] + STEPS
    assert metrics[-1]["cpu_fallbacks"] == before["cpu_fallbacks"]
    # The cosine schedule changes the learning rate at every step.
    assert metrics[-1]["compiles"] == metrics[3]["compiles"]


def test_sampling_stops_compiling():
    prompt = TOKENS[None, : Config.context].to("tpu")
    tokens, compiles = [], []
    for token in sample(new_model("tpu"), prompt, 20):
        tokens.append(token)
        compiles.append(torch.tpu.metrics()["compiles"])

    assert len(set(tokens)) > 1
    assert set(tokens) <= set(range(len(VOCABULARY)))
    assert compiles[-1] == compiles[3]
