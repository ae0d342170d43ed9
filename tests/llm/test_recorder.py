import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

import sapper
from sapper.llm.checkpoints import find_checkpoints
from tests.tiny import tiny_model, tiny_tokenizer

STEPS = 12


class Witness(TrainerCallback):
    """Sees each step's gradient and weights by itself."""

    def __init__(self, fail_at=None):
        self.norms, self.weights, self.fail_at = {}, {}, fail_at

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self.fail_at:
            raise KeyboardInterrupt
        gradients = [w.grad.flatten() for w in model.parameters() if w.grad is not None]
        self.norms[state.global_step + 1] = torch.cat(gradients).norm().item()

    def on_step_end(self, args, state, control, model, **_):
        trained = [w.detach() for w in model.parameters() if w.requires_grad]
        self.weights[state.global_step] = total(trained)


def total(tensors):
    return sum(tensor.double().abs().sum().item() for tensor in tensors)


def train(tmp_path, recorder, *, adapter="default", fail_at=None, resume=None, **options):
    model, witness = tiny_model(num_hidden_layers=1), Witness(fail_at)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if adapter:
            model = get_peft_model(model, LoraConfig(r=2), adapter_name=adapter)
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(400, (24, 6))]
        defaults = {"logging_steps": 5, "save_strategy": "no", "max_grad_norm": 1e9}
        args = TrainingArguments(
            tmp_path / "trainer",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            use_cpu=True,
            disable_tqdm=True,
            **defaults | options,
        )
        callbacks, tokenizer = [witness, recorder], tiny_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        trainer = Trainer(
            model, args, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks
        )
        trainer.train(resume)
    return witness


def recorded(folder):
    return {c.step: total(load_file(c.weight_files[0]).values()) for c in find_checkpoints(folder)}


@pytest.mark.parametrize(
    ("adapter", "select", "count"), [("default", "top:3", 3), ("own", "top:3", 3), (None, None, 8)]
)
def test_keeps_the_weights_of_exactly_the_largest_norms(tmp_path, adapter, select, count):
    out = tmp_path / "record"
    seen = train(tmp_path, sapper.CheckpointRecorder(out, select), adapter=adapter)
    picked = {*sorted(seen.norms, key=seen.norms.get)[-count:], STEPS}
    assert recorded(out) == pytest.approx({step: seen.weights[step] for step in picked}, rel=1e-9)
    log = TrainerState.load_from_json(out / "trainer_state.json").log_history
    assert {line["step"]: line["grad_norm"] for line in log} == pytest.approx(seen.norms, rel=1e-4)
    [final] = out.glob("*model.safetensors")
    assert total(load_file(final).values()) == pytest.approx(seen.weights[STEPS], rel=1e-9)
    assert (out / "chat_template.jinja").exists()


def test_follows_the_trainer_through_a_resume(tmp_path):
    out, options = tmp_path / "record", {"save_strategy": "steps", "save_steps": 4}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, sapper.CheckpointRecorder(out, "freq:3"), fail_at=8, **options)
    assert list(recorded(out)) == [3, 6]
    train(tmp_path, sapper.CheckpointRecorder(out, "freq:3"), resume=True, **options)
    whole = train(tmp_path / "whole", TrainerCallback())
    assert recorded(out) == pytest.approx({n: whole.weights[n] for n in (3, 6, 9, 12)}, rel=1e-9)
    log = json.loads((out / "trainer_state.json").read_text())["log_history"]
    assert [line["step"] for line in log] == list(range(1, STEPS + 1))


def test_never_overwrites_what_it_did_not_write(tmp_path):
    out = tmp_path / "record"
    out.mkdir()
    (out / "README.md").write_text("mine")
    train(tmp_path, sapper.CheckpointRecorder(out, "freq:99"))
    assert (out / "README.md.kept-1").read_text() == "mine"
    (tmp_path / "other" / "checkpoint-5").mkdir(parents=True)
    for folder in (out, tmp_path / "other"):
        with pytest.raises(sapper.InputError, match="holds another run"):
            train(tmp_path, sapper.CheckpointRecorder(folder))


def test_refuses_a_bad_rule_and_the_trainers_own_folder(tmp_path):
    with pytest.raises(sapper.InputError, match="selection rule"):
        sapper.CheckpointRecorder(tmp_path, "best")
    with pytest.raises(sapper.InputError, match="output_dir"):
        train(tmp_path, sapper.CheckpointRecorder(tmp_path / "trainer"), save_strategy="steps")
