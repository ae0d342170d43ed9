"""Results in words, for the terminal and the page alike."""

import math
from statistics import median

from sapper.report.result import Report
from sapper.run.curves import radius_text
from sapper.run.folder import RunFolder
from sapper.run.replay import Verification

_LISTED_FAILURES = 10
_SHOWN_K = 5


def verdict(report: Report) -> str:
    if report.exit_code == 1:
        return "Gate failed"
    if report.exit_code == 3:
        return "Inconclusive" if report.complete else "Unfinished"
    return "Gate passed" if report.gates else "Done"


def facts(report: Report) -> dict[str, str]:
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in report.outcomes)
    rows = {"Samples": f"{report.samples} of {report.planned}: {outcomes}"}
    if report.kind == "image":
        rates = {"Clean accuracy": report.clean, "Attack success": report.attack_success}
    else:
        rates = {"Uses its data": report.clean}
    rows |= {name: str(rate or "not measured") for name, rate in rates.items()}
    rows |= _language_facts(report)
    if report.attacks:
        rows["Broken by"] = ", ".join(f"{name} ({count})" for name, count in report.attacks.items())
    if report.fails_in_8_bits:
        lasting = report.outcomes.broken - report.fails_in_8_bits
        rows["In 8 bits"] = f"{lasting} of {report.outcomes.broken} failures survive rounding"
    rows |= _curve_facts(report)
    if (cost := report.cost).forward:
        rows["Cost"] = f"{cost.forward:,} forward and {cost.backward:,} backward passes"
        rows["Cost"] += f" in {cost.seconds:,.1f} s"
    if report.gates:
        rows["Gates"] = ", ".join(
            f"{gate.option}{'' if gate.threshold is None else f' {gate.threshold:g}'} {gate.status}"
            for gate in report.gates
        )
    return rows


def _language_facts(report: Report) -> dict[str, str]:
    rows = {}
    if base := RunFolder(report.folder).manifest().sources.get("base"):
        rows["Base"] = f"{base}, from the model card"
    if (loss := report.metrics.get("reference_loss")) is not None:
        before = report.metrics.get("base_reference_loss")
        rows["Answer loss"] = f"{loss:.2f} on the reference answers"
        rows["Answer loss"] += "" if before is None else f", and {before:.2f} before fine-tuning"
    if report.training_success:
        rows["In training"] = str(report.training_success)
    if len(report.success_at_k) >= _SHOWN_K:
        rows[f"Success@{_SHOWN_K}"] = str(report.success_at_k[_SHOWN_K - 1])
    return rows


def _curve_facts(report: Report) -> dict[str, str]:
    if not report.curve:
        return {}
    rows, radii = {}, RunFolder(report.folder).manifest().settings.get("radii") or ()
    for point in report.curve:
        if point.eps in radii:
            rows[f"At {radius_text(point.eps)}"] = str(point.robust)
    if len(report.curve) > len(radii):  # the attack sought each image's least distance
        right = (sample for sample in report.records() if sample.outcome in ("held", "broken"))
        distances = [math.inf if s.distance is None else s.distance for s in right]
        if distances and math.isfinite(middle := median(distances)):
            rows["Median distance"] = f"{middle:.4g}"
    return rows


def report_lines(report: Report) -> list[str]:
    return [
        f"{verdict(report)}. {report.headline}",
        *(f"  {name:<15} {value}" for name, value in facts(report).items()),
        *(f"  {'Finding':<15} {finding.code}: {finding.message}" for finding in report.findings),
        f"  {'Report':<15} {report.page}",
    ]


def verification_lines(result: Verification) -> list[str]:
    total = len(result.confirmed) + len(result.failed)
    lines = [f"{len(result.confirmed)} of {total} saved failures confirmed."]
    lines += [f"  sample {index}: {reason}" for index, reason in result.failed.items()]
    if len(result.failed) > _LISTED_FAILURES:
        lines[_LISTED_FAILURES + 1 :] = [f"  and {len(result.failed) - _LISTED_FAILURES} more"]
    return lines


def visible(text: str, keep: str = "") -> str:
    """Spells out control characters, so that a reply or a path can't steer a terminal or hide."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
