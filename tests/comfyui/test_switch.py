"""The switch in ComfyUI's Settings, what the page is told, and Cancel."""

import re

import pytest
import torch
from safetensors.torch import save_file

from flux2_te import Flux2TEError
from flux2_te.model.torch_ops import TorchOps
from tests.comfyui.test_node import assert_same, encode, generate, trunk_of, with_lora


@pytest.mark.parametrize("saved", [None, {}, {"Enabled": False}, {"Precision": "fp32"}])
def test_load_clip_is_its_own_until_the_switch_is_on(their_clip, comfy, settings, saved):
    if saved is not None:
        settings(**saved)
    assert type(their_clip()) is comfy.sd.CLIP


def test_load_clip_gives_our_clip_with_the_chosen_settings(
    their_clip, their_runs, settings, caplog
):
    theirs = their_clip()
    settings(Enabled=True)
    assert_same(encode(their_clip()), encode(theirs))
    assert their_runs == [trunk_of(theirs)] and "in fp32" in caplog.text
    settings(Enabled=True, Precision="bf16")
    encode(their_clip())
    assert "in bf16" in caplog.text


def test_each_change_of_a_setting_makes_comfyui_load_again(weights, settings):
    import nodes

    seen = []
    on = {"Enabled": True}
    for saved in ({}, on, on | {"Precision": "int8"}, on | {"GpuMemory": "all"}, {"Other": 1}):
        settings(**saved)
        seen.append(nodes.CLIPLoader.IS_CHANGED(clip_name="klein.safetensors", type="flux2"))
    assert len(set(seen[:4])) == 4 and seen[4] == seen[0]


def test_a_bad_setting_is_named(their_clip, settings):
    settings(Enabled=True, GpuMemory="lots")
    with pytest.raises(Flux2TEError, match="GPU memory in Settings"):
        their_clip()


def test_another_encoder_is_left_to_load_clip(their_clip, comfy, weights, settings, monkeypatch):
    save_file({"encoder.block.0.layer.0.SelfAttention.k.weight": torch.ones(2)}, weights / "t5.sft")
    monkeypatch.setattr(comfy.sd, "load_clip", lambda **_: "its own")
    settings(Enabled=True, GpuMemory="lots")
    assert their_clip("wan", "t5.sft") == "its own"


def test_the_page_is_told_who_did_the_work_and_why(load_clip, reports):
    clip = load_clip(recipe="z-image")
    encode(clip)
    generate(clip, clip.tokenize("a fox"))
    with_lora(clip, None)
    encode(clip)
    assert [re.sub(r"\d+\.\d\d", "X", line) for line in reports] == [
        "flux2-te encoded a prompt in X s",
        "flux2-te generated text in X s",
        "ComfyUI's own encoder encoded a prompt in X s, "
        "since a LoRA or a merge patches its weights",
    ]


def test_cancel_stops_an_encoding_within_a_layer(load_clip, their_clip, comfy, monkeypatch):
    management = comfy.model_management
    clip = load_clip(recipe="z-image")
    encode(clip, "a first prompt")
    attention = TorchOps.attend
    layers_run = []

    def cancelling_in_the_third(*values, **named):
        layers_run.append(1)
        if len(layers_run) == 3:
            management.interrupt_current_processing()
        return attention(*values, **named)

    monkeypatch.setattr(TorchOps, "attend", cancelling_in_the_third)
    with pytest.raises(management.InterruptProcessingException):
        encode(clip)
    assert len(layers_run) == 3
    assert_same(encode(clip), encode(their_clip("lumina2")))
