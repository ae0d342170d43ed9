"""report.html: one page that needs no other file."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray
from PIL import Image

from sapper.report.plots import curve_plot
from sapper.report.result import Report
from sapper.report.search_plots import search_plots
from sapper.report.text import facts, verdict, visible
from sapper.run.folder import RunFolder
from sapper.run.records import FAILS_IN_8_BITS, Sample

SHOWN_FAILURES = 30
_THUMBNAIL = (192, 192)


@dataclass(frozen=True)
class Card:
    sample: Sample
    original: str
    change: str
    image: str


def write_page(report: Report) -> None:
    folder = RunFolder(report.folder)
    manifest, samples = folder.manifest(), report.records()
    broken = {sample.index: sample for sample in samples if sample.outcome == "broken"}
    plots = [curve_plot(report.curve, manifest.settings["eps"])] if report.curve else []
    if report.kind == "llm":
        plots += search_plots(report, samples, folder)
    templates = Environment(
        loader=PackageLoader("sapper.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value, keep="\n\t") if type(value) is str else value,
    )
    page = templates.get_template(f"{report.kind}.html").render(
        report=report,
        manifest=manifest,
        verdict=verdict(report),
        facts=facts(report),
        failures=list(islice(broken.values(), SHOWN_FAILURES)),
        errors=[sample for sample in samples if sample.outcome == "error"][:SHOWN_FAILURES],
        cards=list(islice(_cards(report, broken), SHOWN_FAILURES)),
        plots=plots,
        fails_in_8_bits=FAILS_IN_8_BITS,
        class_names=dict(enumerate(manifest.class_names or ())),
    )
    folder.write(report.page.name, page.encode())


def _cards(report: Report, broken: dict[int, Sample]) -> Iterator[Card]:
    for arrays in report.examples():
        rows = zip(arrays["index"].tolist(), arrays["original"], arrays["image"], strict=True)
        for index, original, image in rows:
            if index in broken:
                change = image - original
                stretched = 0.5 + change / (2 * np.abs(change).max() or 1)
                yield Card(broken[index], _png(original), _png(stretched), _png(image))


def _png(pixels: NDArray[Any]) -> str:
    """Base64 of a (C, H, W) image in [0, 1]."""
    shown = pixels[:3].transpose(1, 2, 0) if len(pixels) >= 3 else pixels[0]
    image = Image.fromarray((255 * shown).round().clip(0, 255).astype(np.uint8))
    image.thumbnail(_THUMBNAIL)
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return base64.b64encode(encoded.getvalue()).decode()
