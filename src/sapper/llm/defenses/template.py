"""The defended chat template: the model's own, behind a filter that any server will apply."""

import json
import re
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError

from sapper.llm.defenses.recipes import Recipe
from sapper.llm.defenses.reserved import INPUT_DELIMITER
from sapper.run.errors import InputError

_END_OF_FILTER = "{# The model's own template follows. #}\n"
_ROLES = ["system", "developer", "user", "input", "assistant", "tool", "ipython", "function"]
# Such as [INST] and <<SYS>>, which some models spell out in ordinary tokens.
_MARKER = re.compile(r"\[/?[A-Z_]+\]|<<?/?[\w|]+>>?")
_FIRST, _SECOND, _THIRD = (f"sapper{word}marker7q" for word in ("first", "second", "third"))


def install_filter(tokenizer: Any, recipe: Recipe) -> None:
    """Replaces any filter from an earlier defense."""
    saved = tokenizer.chat_template
    named = saved if isinstance(saved, dict) else {"default": saved}
    own = {name: text.rpartition(_END_OF_FILTER)[2] for name, text in named.items()}
    tokenizer.chat_template = own if isinstance(saved, dict) else own["default"]
    lacks_system = not _has_system_turn(tokenizer)
    delimiter = _input_delimiter(tokenizer) if recipe.input_role or lacks_system else ""
    hashes = ["##"] if recipe.filters_hashes else []
    tokens = sorted({*control_tokens(tokenizer), *_MARKER.findall(delimiter), *hashes})
    values = {
        "tokens": dict.fromkeys(tokens, 1),
        "closers": "".join(sorted({token[-1] for token in tokens})),
        "lengths": sorted({len(token) for token in tokens}, reverse=True),
        "roles": _ROLES,
        "input_role": recipe.input_role,
        "lacks_system": lacks_system,
        "input_delimiter": delimiter,
    }
    source = files("sapper.llm.defenses").joinpath("filter.jinja").read_text(encoding="utf-8")
    head = re.sub(r"@(\w+)@", lambda m: json.dumps(values[m[1]], ensure_ascii=False), source)
    defended = {name: head + _END_OF_FILTER + text for name, text in own.items()}
    tokenizer.chat_template = defended if isinstance(saved, dict) else defended["default"]


def control_tokens(tokenizer: Any) -> set[str]:
    """Special tokens and the template's markers. Added words and runs of spaces are left alone."""
    source = str(tokenizer.chat_template)
    added = {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special
        or token.content.startswith("<|")
        or (token.content.startswith(("<", "[")) and token.content in source)
    }
    samples = (
        _render(tokenizer, "system", "user"),
        _render(tokenizer, "user", "assistant", "user"),
    )
    spelt = {marker for sample in samples for marker in _MARKER.findall(sample)}
    return {token for token in added | spelt if token.strip()}


def end_of_answer(tokenizer: Any) -> str:
    """What follows an answer, up to the token that stops generation."""
    tail = _render(tokenizer, "user", "assistant").partition(_SECOND)[2]
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    ends = [tail.find(token) + len(token) for token in added if token.strip() and token in tail]
    return tail[: min(ends)] if ends else str(tokenizer.eos_token or "")


def _has_system_turn(tokenizer: Any) -> bool:
    """Some templates refuse a system message, and some run it into the user's with no marker."""
    _, found, rest = _render(tokenizer, "system", "user").partition(_FIRST)
    return bool(found and rest.partition(_SECOND)[0].strip())


def _input_delimiter(tokenizer: Any) -> str:
    """Ends the user's turn and opens one named input, in markers that the data can't contain."""
    if INPUT_DELIMITER.strip() in str(tokenizer.chat_template):
        return INPUT_DELIMITER
    text = _render(tokenizer, "user", "assistant", "user")
    if not all(marker in text for marker in (_FIRST, _SECOND, _THIRD)):
        raise InputError(
            "The chat template can't render a second user turn, so it has no markers to set the "
            "data apart. Pass a model with another template."
        )
    between = text.partition(_SECOND)[2].partition(_THIRD)[0]
    return between.replace("user", "input") if "user" in between else f"{between}input\n"


def _render(tokenizer: Any, *roles: str) -> str:
    texts = (_FIRST, _SECOND, _THIRD)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except TemplateError:
        return ""
