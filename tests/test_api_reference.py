"""The generated reference is current, and the docstrings behind it agree with the code."""

import doctest
import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardstep

ROOT = Path(__file__).parents[1]
generator = SimpleNamespace(**runpy.run_path(ROOT / "docs/generate_api.py"))
DEFINITIONS = {definition.name: definition for _, definition in generator.list_api_sections()}
DOCTEST_MODULES = [
    ".".join(["shardstep", *path.relative_to(ROOT / "src").with_suffix("").parts])
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in path.read_text()
]
# Together, these options create every state key of each optimizer.
STATE_OPTIONS = {
    "AdaBelief": [{}],
    "AdamW": [{"amsgrad": True}],
    "Lion": [{"optim_bits": 8}],
    "LuminaV": [{"fused_single_pass": True}],
    "Muon": [
        {"algo": "adamuon"},
        {"momentum_bits": 8},
        {"algo": "normuon", "normuon_dim": "longer"},
        {"algo": "normuon", "row_fraction": 0.5},
    ],
    "TurboAdam": [{}, {"m_codec": "ustate"}, {"m_codec": "costate", "error_feedback": True}],
}


def test_generated_pages_are_current():
    for path, expected in generator.render_pages().items():
        assert path.read_text() == expected, f"{path.name} is out of date; run python docs/generate_api.py"


@pytest.mark.parametrize("name", DEFINITIONS)
def test_every_argument_is_documented(name):
    definition = DEFINITIONS[name]
    assert definition.docstring
    argument_names = {argument.name for argument in generator.list_arguments(definition)} - {"*"}
    assert generator.parse_entries(definition.docstring, "Args").keys() == argument_names


@pytest.mark.parametrize("name", STATE_OPTIONS)
def test_documented_state_keys_and_dtypes_match_the_state(name):
    entries, actual_keys = generator.parse_entries(DEFINITIONS[name].docstring, "State"), set()
    for options in STATE_OPTIONS[name]:
        model = torch.nn.Linear(128, 32, dtype=torch.bfloat16)
        optimizer = getattr(shardstep, name)(model, master_weights="semi", **options)
        model(torch.randn(2, 128, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        for key, value in (item for param_state in optimizer.state.values() for item in param_state.items()):
            actual_keys.add(key)
            dtype_name = str(torch.as_tensor(value).dtype).removeprefix("torch.")
            follows_state_dtype = dtype_name == "bfloat16" and "dtype" in entries[key]
            assert follows_state_dtype or dtype_name in entries[key], f"{key} is {dtype_name}"
    assert actual_keys == entries.keys()


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_docstring_examples_run(module_name):
    if module_name.startswith("shardstep.integrations."):
        pytest.importorskip(module_name.rpartition(".")[2])
    module = importlib.import_module(module_name)
    assert doctest.testmod(module, extraglobs={"shardstep": shardstep, "torch": torch}).failed == 0
