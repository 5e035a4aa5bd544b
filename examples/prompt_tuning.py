"""Trains a prompt that makes the model answer in capitals. Set TEPALS_INITIAL_PEERS to your swarm."""

import argparse

import torch
from transformers import AutoTokenizer

from tepals import AutoDistributedModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="shouting-prompt")
args = parser.parse_args()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoDistributedModelForCausalLM.from_pretrained(args.model, tuning_mode="deep_ptune", pre_seq_len=8)

words = ["river", "green apple", "good morning", "stone", "the old house", "window", "little dog", "music"]
batch = tokenizer([f"{word}: {word.upper()}!" for word in words], padding=True, return_tensors="pt")
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(args.steps):
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(args.output)

model = AutoDistributedModelForCausalLM.from_pretrained(args.output)
print(tokenizer.decode(model.generate(**tokenizer("garden:", return_tensors="pt"), max_new_tokens=4)[0]))
