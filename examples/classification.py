"""Trains a sentiment classifier with transformers' Trainer. Set TEPALS_INITIAL_PEERS to your swarm."""

import argparse

import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments, pipeline

from tepals import AutoDistributedModelForSequenceClassification

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="sentiment")
args = parser.parse_args()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoDistributedModelForSequenceClassification.from_pretrained(
    args.model, id2label={0: "bad", 1: "good"}, pad_token_id=tokenizer.pad_token_id, tuning_mode="ptune", pre_seq_len=4
)

opinions = [["awful", "a waste of time", "dull", "very bad"], ["wonderful", "a real delight", "great", "very good"]]
examples = [
    tokenizer(f"The {thing} was {opinion}") | {"label": label}
    for thing in ("film", "soup", "concert", "book")
    for label in (0, 1)
    for opinion in opinions[label]
]
settings = TrainingArguments(args.output, max_steps=args.steps, learning_rate=3e-3, logging_steps=1, save_strategy="no")
trainer = Trainer(model, settings, train_dataset=examples, processing_class=tokenizer)
trainer.train()
trainer.save_model()

model = AutoDistributedModelForSequenceClassification.from_pretrained(args.output)
classify = pipeline("text-classification", model=model, tokenizer=tokenizer)
print(classify(["The hotel was lovely", "The hotel was terrible"]))
