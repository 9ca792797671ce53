"""Each snippet of docs/recipes.md gives the updates of the recipe that it ports."""

import functools
import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.recipes import recipe_references as references
from tests.recipes.recipe_references import step_adamw, step_dion, step_jordan, step_nanochat
from tests.utils import processes, runs

STEP_COUNT = 6


@functools.cache
def load_snippets():
    """Return the code under each heading."""
    page, snippets = (processes.ROOT / "docs/recipes.md").read_text(), {}
    for new_heading, code in re.findall(r"^#+ (.*)|^```python\n((?s:.*?))^```", page, re.MULTILINE):
        if new_heading:
            heading = new_heading
        else:
            snippets[heading] = snippets.get(heading, "") + code
    return snippets


def run_snippet(heading):
    """Run the code under `heading`, after the snippets that only define the model and other names."""
    definitions = [code for code in load_snippets().values() if "optimizer =" not in code]
    namespace = {"__name__": __name__}
    exec("".join([*definitions, load_snippets()[heading]]), namespace)
    # Rounding a weight of size 1 to float32 would be a large part of AdamW's update.
    torch.nn.init.normal_(namespace["embedding"], std=0.1)
    for vector in namespace["vectors"]:
        torch.nn.init.normal_(vector, std=0.1)
    return SimpleNamespace(**namespace)


def make_rules(matrix_rule, other_rule):
    return {"matrices": matrix_rule, **dict.fromkeys(["embedding", "head", "vectors"], other_rule)}


def make_dion_rules(muon_options, **options):
    adamw = partial(step_adamw, lr=0.01, betas=(0.9, 0.95), eps=1e-8, **options)
    return make_rules(partial(step_dion, lr=0.01, **muon_options, **options), adamw)


def make_nanochat_rules(**options):
    adamw, width_factor = partial(step_adamw, eps=1e-10), (32 / 768) ** -0.5
    return {
        "matrices": partial(step_nanochat, lr=0.02, weight_decay=0.2, **options),
        "embedding": partial(adamw, lr=0.2 * width_factor, betas=(0.8, 0.995), weight_decay=0.001),
        "head": partial(adamw, lr=0.004 * width_factor, betas=(0.8, 0.96), weight_decay=0.01),
        "vectors": partial(adamw, lr=0.5 * 0.01, betas=(0.8, 0.95), weight_decay=0.05),
    }


def step_with_warmup(weight, grad, state, count):
    progress = min((count - 1) / 4, 1)
    weight_decay = 0.2 * math.cos(math.pi / 2 * (count - 1) / STEP_COUNT) ** 2
    return step_jordan(weight, grad, state, count, 0.02, weight_decay, (1 - progress) * 0.85 + progress * 0.97)


JORDAN_ADAMW = partial(step_adamw, lr=3e-4, betas=(0.9, 0.95), eps=1e-10)
RULES = {
    "torch.optim.Muon": make_rules(
        partial(step_jordan, lr=0.02, weight_decay=0.1),
        partial(step_adamw, lr=3e-4, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01),
    ),
    "Keller Jordan's Muon": make_rules(
        partial(step_jordan, lr=0.02, weight_decay=0.01), partial(JORDAN_ADAMW, weight_decay=0.01)
    ),
    "Moonlight": make_rules(
        partial(references.step_moonlight, lr=1e-3, weight_decay=0.1),
        partial(references.step_moonlight_adamw, lr=1e-3, weight_decay=0.1),
    ),
    "dion.Muon": make_dion_rules({}, weight_decay=0.01),
    "dion.NorMuon": make_dion_rules({"muon_beta2": 0.9}, weight_decay=0.1, is_cautious=True),
    "dion.Dion3": make_dion_rules({"muon_beta2": 0.95, "fraction": 0.25}, weight_decay=0.01),
    "With options alone": make_nanochat_rules(has_muon_eq_and_muon_plus=False),
    "With MuonEq and Muon+": make_nanochat_rules(has_muon_eq_and_muon_plus=True),
    "Momentum warm-up": make_rules(step_with_warmup, partial(JORDAN_ADAMW, weight_decay=0.0)),
}


def test_every_optimizer_on_the_page_has_a_reference():
    assert [heading for heading, code in load_snippets().items() if "optimizer =" in code] == list(RULES)


@pytest.mark.parametrize("heading", RULES)
def test_snippet_matches_reference(heading):
    snippet = run_snippet(heading)
    params = [*snippet.matrices, snippet.embedding, snippet.head, *snippet.vectors]
    kinds = ["matrices"] * len(snippet.matrices) + ["embedding", "head"] + ["vectors"] * len(snippet.vectors)
    start = runs.clone_tensors(params)
    expected, states = [weight.double() for weight in start], [{} for _ in params]
    for step in range(STEP_COUNT):
        if hasattr(snippet, "set_hyperparameters"):
            snippet.set_hyperparameters(step, warmup_step_count=4, step_count=STEP_COUNT)
        runs.set_gradients(params, step)
        for index, (param, kind) in enumerate(zip(params, kinds, strict=True)):
            expected[index] = RULES[heading][kind](expected[index], param.grad.double(), states[index], step + 1)
        snippet.optimizer.step()
    runs.assert_updates_close(params, expected, start=start)


def test_torch_snippet_matches_torch_to_bf16_precision():
    snippet = run_snippet("torch.optim.Muon")
    params = [*snippet.matrices, snippet.embedding, snippet.head, *snippet.vectors]
    start, count = runs.clone_tensors(params), len(snippet.matrices)
    expected = [torch.nn.Parameter(weight.clone()) for weight in start]
    optimizers = torch.optim.Muon(expected[:count], lr=0.02), torch.optim.AdamW(expected[count:], lr=3e-4)
    for step in range(STEP_COUNT):
        runs.set_gradients(expected, step)
        for optimizer in optimizers:
            optimizer.step()
    runs.train(snippet.optimizer, params, range(STEP_COUNT))
    runs.assert_updates_close(params[:count], expected[:count], 4 * torch.finfo(torch.bfloat16).eps, start[:count])
    runs.assert_updates_close(params[count:], expected[count:], start=start[count:])
