"""LoRA adapters: applying them to a span's matrices, and reading peft's files."""
