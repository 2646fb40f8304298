"""Random sequences of what programs do to a model, on ours and on transformers' own."""

import copy
import random

import peft
import pytest
import torch
import transformers
from optimum import quanto
from torch import nn

from flux2_te import TextEncoder
from tests import references as ref
from tests.hosts.transformers.conftest import DEVICE, assert_rows_agree, batch

STEPS = 12
ROUNDED_LIMIT = 0.1  # of a row of a model in 16 bits, or in INT8


class Program:
    """Does each step to one model. Two programs with one seed make the same choices."""

    def __init__(self, model, seed, folder):
        self.model = model
        self.random = random.Random(seed)
        self.folder = folder
        self.hooks = []
        self.has_other_weights = False
        self.has_lora = False
        self.is_quantised = False
        self.is_rounded = False

    @property
    def is_changed(self):
        return bool(self.has_other_weights or self.has_lora or self.hooks)

    def possible_steps(self):
        steps = ["freeze", "move", "walk", "hook", "unhook", "call", "generate"]
        if not self.is_quantised:  # transformers' own model could not do these then
            steps += ["cast", "merge", "load", "copy", "step"]
        if not (self.is_quantised or self.has_lora):
            steps += ["save", "add_lora", "quantise"]
        return steps

    def batch(self):
        return batch(self.random.randrange(100), device=self.model.device)

    def linear(self):
        layer = self.random.choice(self.model.model.layers)
        return self.random.choice([layer.mlp.up_proj, layer.self_attn.o_proj])

    def freeze(self):
        first = self.random.choice([0, 12, 23, 99])
        for index, parameter in enumerate(self.model.parameters()):
            parameter.requires_grad = index >= first and not self.is_quantised

    def cast(self):
        dtype = self.random.choice([torch.bfloat16, torch.float32])
        # Even where the weights survive a cast and its reversal, the rotary's frequencies do not.
        self.has_other_weights |= self.is_rounded and dtype == torch.float32
        self.is_rounded |= dtype == torch.bfloat16
        self.model.to(dtype)

    def move(self):
        nn.ModuleList([self.model]).to(self.random.choice(["cpu", DEVICE]))

    def walk(self):
        sizes = [len(list(part.parameters(recurse=False))) for part in self.model.modules()]
        norms = [part.weight.data for part in self.model.modules() if "Norm" in type(part).__name__]
        return torch.cat([torch.tensor(sizes), torch.cat(norms).float().cpu()])

    def merge(self):
        weight = self.linear().weight
        weight.data += self.random.uniform(0.1, 0.3) * weight.data.flip(0)
        self.has_other_weights = True

    def load(self):
        weights = self.model.state_dict()
        name = self.random.choice([name for name in weights if ".layers." in name])
        self.model.load_state_dict(weights | {name: 1.25 * weights[name]})
        self.has_other_weights = True

    def hook(self):
        self.hooks.append(self.linear().register_forward_hook(lambda _, x, y: 1.25 * y))

    def unhook(self):
        while self.hooks:
            self.hooks.pop().remove()

    def add_lora(self):
        torch.manual_seed(self.random.randrange(100))
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, self.model)
        self.has_lora = True

    def quantise(self):
        self.unhook()  # a quantiser would drop them with the layers that it replaces
        quanto.quantize(self.model, weights=quanto.qint8, exclude="lm_head")
        quanto.freeze(self.model)
        self.model.requires_grad_(False)
        self.is_quantised = True

    def copy(self):
        self.unhook()
        original, self.model = self.model, copy.deepcopy(self.model)
        for parameter in original.parameters():
            parameter.data.zero_()

    def save(self):
        self.model.save_pretrained(self.folder)
        saved = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype="auto")
        return nn.utils.parameters_to_vector(saved.parameters()).detach()

    def call(self):
        with torch.set_grad_enabled(self.random.random() < 0.5):
            return self.model(**self.batch()).logits.detach()

    def generate(self):
        ids = self.batch()["input_ids"][:1]
        written = self.model.generate(ids, max_new_tokens=3, min_length=0)
        # Rounding may tip a near tie between two tokens.
        return None if self.is_rounded or self.is_quantised else written.float()

    def step(self):
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if trained:
            self.model(**self.batch()).logits.float().square().mean().backward()
            torch.optim.SGD(trained, lr=0.01).step()
            self.model.zero_grad()
            self.has_other_weights |= any(p.requires_grad for p in self.model.model.parameters())


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return ref.save_random_model(folder, num_hidden_layers=4, tie_word_embeddings=True)


def described(model):
    return [(name, p.shape, p.device, p.requires_grad) for name, p in model.named_parameters()]


@pytest.mark.parametrize("seed", range(60))
def test_values_and_trainable_sets_agree_after_each_step(
    seed, small, small_bf16, tied, tmp_path, fallbacks
):
    folder = [small, small_bf16, tied][seed % 3]
    how = {"dtype": torch.float32, "device_map": DEVICE}
    gpu_memory = ["auto", "none"][seed % 2]
    ours = TextEncoder.from_pretrained(folder, gpu_memory=gpu_memory, **how)
    ours = Program(ours, seed, tmp_path / "ours")
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(folder, **how)
    theirs = Program(theirs, seed, tmp_path / "theirs")
    steps = random.Random(-seed)
    for _ in range(STEPS):
        step = steps.choice(theirs.possible_steps())
        print(step)
        results = [getattr(program, step)() for program in (ours, theirs)]
        limit = ROUNDED_LIMIT if theirs.is_rounded or theirs.is_quantised else 1e-4
        if results[1] is not None:
            assert_rows_agree(*results, limit)
        assert described(ours.model) == described(theirs.model)
        if not theirs.is_quantised:
            for a, b in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
                torch.testing.assert_close(a.detach().cpu(), b.detach().cpu())

        has_been_quantised = isinstance(ours.model.model.layers[0].mlp.down_proj, quanto.QLinear)
        fallbacks.clear()
        with torch.no_grad():
            states = [each.model(**each.batch()).hidden_states[-1] for each in (ours, theirs)]
        assert_rows_agree(*states, limit)
        assert bool(fallbacks) == (theirs.is_changed or has_been_quantised), fallbacks
