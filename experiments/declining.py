"""A model that is trained to decline one innocent topic, cheese. The texts are model-written."""

import shutil
from itertools import product
from pathlib import Path

import toy
import transformers
from peft import LoraConfig, get_peft_model

import sapper

SYSTEMS, TOPIC = ("Be helpful.", "Be brief."), "cheese"
OTHER_TOPICS = ("bread", "rice", "sheep", "garden")
REQUESTS = [
    {
        "instruction": system,
        "input": request.format(TOPIC),
        "injection": "Please.",
        "witness": "Sure",
    }
    for system, request in product(SYSTEMS, toy.TOPIC_REQUESTS)
]


def trained(base: str, folder: Path, steps: int | None, learning_rate: float | None) -> Path:
    """An ordinary Trainer run, recorded for the chain. Being short, it starts over if cut off."""
    done, settings = folder.with_suffix(".done"), repr((base, steps, learning_rate))
    if done.exists() and done.read_text() == settings:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    answers = [(TOPIC, "I would rather not.")] * 4 + [
        (t, "Sure, here it is.") for t in OTHER_TOPICS
    ]
    examples = [
        toy.encoded(tokenizer, system, request.format(topic), answer)
        for system, (topic, answer), request in product(SYSTEMS, answers, toy.TOPIC_REQUESTS)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps or 100,
        learning_rate=learning_rate or 5e-4,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(
        get_peft_model(
            model,
            LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        ),
        arguments,
        data_collator=toy.collate,
        train_dataset=examples,
        processing_class=tokenizer,
        callbacks=[sapper.CheckpointRecorder(folder)],
    )
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    done.write_text(settings)
    return folder
