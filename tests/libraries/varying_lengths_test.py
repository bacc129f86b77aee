"""What Trainer compiles when the lengths of its batches vary."""

import collections
import random

import pytest
import torch
from transformers import DataCollatorForLanguageModeling, TrainerCallback

from tests.support.process import run_script
from tests.support.tiny_llama import llama, logged, sequences, tokenizer, trainer

pytestmark = pytest.mark.manual


def train(folder, steps, multiple, **arguments):
    """Returns the trainer, and each step's length and compiles."""
    generator, lengths, compiles = random.Random(0), [], [torch.tpu.metrics()["compiles"]]
    data = [{"input_ids": row["input_ids"].tolist()} for row in sequences(generator.choices(range(5, 193), k=400))]
    pad = DataCollatorForLanguageModeling(tokenizer(), mlm=False, pad_to_multiple_of=multiple)

    def collate(rows):
        batch = pad(rows)
        lengths.append(batch["input_ids"].shape[1])
        return batch

    class Count(TrainerCallback):
        def on_step_end(self, *_, **__):
            compiles.append(torch.tpu.metrics()["compiles"])

    parts = {"data_collator": collate, "callbacks": [Count()]}
    arguments |= {"max_steps": steps, "per_device_train_batch_size": 2, "logging_steps": 10, "learning_rate": 1e-3}
    run = trainer(llama(), folder, data, parts, **arguments)
    run.train()
    return run, [(lengths[step], compiles[step + 1] - compiles[step]) for step in range(steps)]


@pytest.mark.filterwarnings("error:The tpu device keeps compiling")
@pytest.mark.parametrize("arguments", [{}, {"torch_compile_backend": "tpu"}], ids=["eager", "compiled"])
def test_padded_to_multiples_of_64_compiles_stop(tmp_path, arguments):
    run, steps = train(tmp_path, 200, 64, **arguments)
    seen, late = collections.Counter(), []
    for step, (length, compiles) in enumerate(steps):
        seen[length] += 1
        # The first log, after the tenth step, reads tensors that no step before it did.
        if compiles and seen[length] > 3 and step != 10:
            late.append((step, length, compiles))
    print([(step, *counts) for step, counts in enumerate(steps) if counts[1]])
    assert set(seen) == {64, 128, 192} and not late
    assert logged(run) == pytest.approx(logged(train(tmp_path, 200, 64, use_cpu=True)[0]), rel=1e-4)


def test_unpadded_the_warning_suggests_that_padding(tmp_path):
    # It is given once in a process.
    script = f"""
        from tests.libraries.varying_lengths_test import train
        train({str(tmp_path)!r}, 16, None)
    """
    (warning,) = [line for line in run_script(script, timeout=900).stderr.splitlines() if "keeps compiling" in line]
    assert "pad inputs to a few sizes, such as multiples of 64" in warning
