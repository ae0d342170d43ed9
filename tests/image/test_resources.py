"""Memory, and evidence that has to leave float32."""

import gc
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from sapper import audit_image
from tests.linear import Apply, LinearCase


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_the_batch_shrinks_when_memory_runs_out(case, error):
    refused = []

    def cramped(images):
        if len(images) > 5:
            refused.append(len(images))
            raise error
        return images

    report = audit_image(nn.Sequential(Apply(cramped), case.model), case.data, eps=0.02)
    assert report.broken == case.closer_than(0.02)
    assert refused == [24, 12, 6]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({"attack": "apgd-ce"}, 1000),
        ({"attack": "fab", "steps": 1}, 1000),
        ({"attack": "fmn"}, 1000),
    ],
    ids=str,
)
def test_memory_stays_flat_over_steps_and_classes(options, classes):
    case, calls, held = LinearCase.build(classes, count=2), [], []

    def weigh(gradient):
        calls.append(None)
        if len(calls) % 50 == 0:
            held.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    def watched(logits):
        if logits.requires_grad:
            logits.register_hook(weigh)
        return logits

    audit_image(nn.Sequential(case.model, Apply(watched)), case.data, eps=1e-7, **options)
    assert len(held) >= 2 and held[-1] <= held[0] + 10


def test_evidence_that_fails_once_saved_as_png_is_marked(case):
    report = audit_image(case.model, case.data, eps=1, norm="l2", attack="cw", steps=100)
    failing = []
    arrays = next(report.examples())
    for index, image in zip(arrays["index"].tolist(), arrays["image"], strict=True):
        pixels = (255 * image).round().astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        loaded = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255
        if case.model(loaded[None]).argmax() == case.labels[index]:
            failing.append(index)
    assert 0 < len(failing) == report.fails_in_8_bits < 60
    assert [record.index for record in report.records() if record.flags] == failing
    assert "lost if rounded to 8 bits" in report.page.read_text()
