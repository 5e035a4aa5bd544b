"""An OpenAI-style API and a chat page, in front of a swarm."""
