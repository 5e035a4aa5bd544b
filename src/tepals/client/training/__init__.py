"""Fine-tuning through the swarm: autograd, prompt tuning, LoRA adapters, and saving them."""
