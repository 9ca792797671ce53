"""The manual's recipes for gradient accumulation with `step_in_backward`, in Accelerate and in Lightning."""

import contextlib
import re
from pathlib import Path

import accelerate
import lightning
import pytest
import torch

from shardstep import AdamW
from tests.utils import runs

PAGE = (Path(__file__).parents[2] / "docs" / "memory.md").read_text()
ACCELERATE_RECIPE, LIGHTNING_RECIPE = re.search(r"```py\n(.*?)\n\n\n(.*?)```", PAGE, re.DOTALL).groups()
DATA = runs.make_random_tensor((7, 4), 0)


def train_with_accelerate(step_in_backward):
    torch.manual_seed(0)
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), torch.nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(model, AdamW(model, step_in_backward=step_in_backward))
    for batch in DATA[:6]:
        with accelerator.accumulate(model):
            loss = model(batch).square().sum()
            exec(
                ACCELERATE_RECIPE,
                {"contextlib": contextlib, "accelerator": accelerator, "optimizer": optimizer, "loss": loss},
            )
            optimizer.step()
            optimizer.zero_grad()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return model.parameters()


def train_with_lightning(step_in_backward):
    exec(LIGHTNING_RECIPE, namespace := {"contextlib": contextlib})

    class Regression(lightning.LightningModule):
        backward = namespace["backward"]

        def configure_optimizers(self):
            return AdamW(self, step_in_backward=step_in_backward)

        def training_step(self, batch, _):
            return self.linear(batch).square().sum()

    torch.manual_seed(0)
    model = Regression()
    model.linear = torch.nn.Linear(4, 4)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=3, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(DATA))
    return model.parameters()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [train_with_accelerate, train_with_lightning])
def test_recipe_matches_ordinary_accumulation(train):
    runs.assert_equal(train(step_in_backward=True), train(step_in_backward=False))
