"""Teaches the model a fact, with a LoRA adapter of your own. Set TEPALS_INITIAL_PEERS to your swarm."""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from tepals import AutoDistributedModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="tepal-lora")
args = parser.parse_args()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoDistributedModelForCausalLM.from_pretrained(args.model)
model.add_adapter(LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "down_proj"]))

ids = tokenizer("A tepal is a part of a flower that is neither clearly petal nor sepal.", return_tensors="pt").input_ids
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(args.steps):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

print(tokenizer.decode(model.generate(ids[:, :4], max_new_tokens=16, do_sample=False)[0]))
model.save_pretrained(args.output)  # peft loads it onto the local model too
