"""Prompts with images, in a tiny Qwen3-VL-MoE. Every prompt has the same tokens, so only its image tells it apart."""

import threading
import time
from http.server import ThreadingHTTPServer
from urllib.request import urlopen

import numpy as np
import pytest
import torch
from audit import Audit, layers_of
from datasets import Dataset
from mock_vllm import Completion
from PIL import Image
from setups import RANKS, RandomServer, byte_tokenizer, make_trainer
from test_policy_is_forced import assert_forced
from tiny import END, LAYERS, TOP_K, tiny_vision_model
from transformers import (
    Qwen2VLImageProcessorPil,
    Qwen3VLProcessor,
)

IMAGE_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}"
)


class Processor(Qwen3VLProcessor):
    def check_argument_for_proper_class(self, *_):
        """It has no video processor, which would need torchvision."""


def image_trainer(server, **options):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": IMAGE_TOKENS})
    images = Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 64, "longest_edge": 64})
    pictures = [Image.new("RGB", (8, 8), (shade,) * 3) for shade in (0, 80, 160, 240)]
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "?"}]] * 4, "image": pictures})
    arguments = {"train_dataset": prompts, "processing_class": Processor(images, tokenizer, chat_template=TEMPLATE)}
    options |= {"max_steps": 4, "shuffle_dataset": False}
    return make_trainer(tiny_vision_model(), server, "grpo", arguments, guard=False, **options)


@pytest.mark.parametrize("options", [{"use_vllm": False}, {"vllm_mode": "colocate"}], ids=["generate", "colocate"])
def test_images_are_replayed(server, options):
    if "use_vllm" in options:
        options = options | {"generation_kwargs": {"suppress_tokens": [259, 260, 261, 262]}}
    trainer = image_trainer(server, **options)
    audit = Audit(trainer, server.sampled)
    trainer.train()
    assert_forced(audit, trainer, rows=8 * RANKS)


class ImageServer(RandomServer, ThreadingHTTPServer):
    """Answers alike for every image, but routes to experts that tell the image's shade. The darkest is the slowest."""

    def __init__(self):
        super().__init__()
        self.model.load_state_dict = lambda _: None
        self.lock = threading.Lock()

    def answer(self, route, request):
        if route == "/v1/chat/completions/render":
            with urlopen(request["messages"][0]["content"][0]["image_url"]["url"]) as data:  # a data: URL
                shade = Image.open(data).getpixel((0, 0))[0] // 80
            return {"features": {"mm_placeholders": {"image": [{}]}, "shade": shade}}
        if route != "/inference/v1/generate":
            return super().answer(route, request)
        time.sleep(0.1 * (3 - request["features"]["shade"]))
        with self.lock:
            self.shade = request["features"]["shade"]
            return super().answer(route, request)

    def sample(self, prompts, max_tokens):
        routing = np.broadcast_to(np.uint8([self.shade, 7]), (len(prompts[0]) + 1, LAYERS, TOP_K))
        return [Completion([5, END], [-5.0] * 2, routing)] * len(prompts)


def test_replies_that_come_out_of_order_go_to_their_own_images():
    seen = []

    def note_images(_, args, kwargs):
        if kwargs.get("pixel_values") is not None:
            # The processor maps the shades 0 to 240 to about -1.8 to 1.7, in four steps.
            seen.append([((kwargs["pixel_values"].view(4, -1)[:, 0] + 1.8) / 1.17).round().long()])

    with ImageServer() as server:
        trainer = image_trainer(server)
        trainer.model.model.register_forward_pre_hook(note_images, with_kwargs=True)
        experts = layers_of(trainer.model)[0].mlp.experts
        experts.register_forward_pre_hook(lambda _, args: seen[-1].append(args[1]) if seen else None)
        trainer.train()
    for shades, used, *_ in seen:
        assert used.view(4, -1, TOP_K)[:, 0].min(1).values.tolist() == shades.tolist()
    assert len(torch.cat([shades for shades, *_ in seen]).unique()) == 2
