"""Times the gateway against the Python API, on one swarm of three servers. Run it on an idle machine."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from transformers import AutoTokenizer

from tepals import AutoDistributedModelForCausalLM
from tepals.cli.demo import DEFAULT_MODEL
from tepals.cli.local_swarm import LocalSwarm
from tepals.core.blocks import Blocks
from tepals.model.checkpoint.checkpoint import Checkpoint

NEW_TOKENS, USERS, REPEATS = 64, 16, 5


def question(nth):
    return [{"role": "user", "content": f"Write a long story about the number {nth}."}]


def speed(answer, users):
    """Tokens a second, from the first request to the last token, prompts included."""
    began = time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        tokens = sum(pool.map(answer, range(users)))
    return tokens / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    checkpoint = Checkpoint(parser.parse_args().model)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.source)
    checkpoint.fetch()
    with LocalSwarm() as swarm:
        address, folder = swarm.start_bootstrap(), str(checkpoint.folder)
        for span in Blocks(0, checkpoint.config().num_hidden_layers).split(3):
            swarm.start_server(folder, span, "--torch_dtype", "float32", "--device", "cpu").wait_for("(Started)")
        client = openai.OpenAI(base_url=swarm.start_gateway(folder).wait_for(r"is at (\S+)") + "/v1", api_key="none")
        model = AutoDistributedModelForCausalLM.from_pretrained(folder, initial_peers=[address])

        def through_python(nth):
            prompt = tokenizer.apply_chat_template(question(nth), add_generation_prompt=True, return_tensors="pt")
            tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
            return tokens.shape[1] - prompt.input_ids.shape[1]

        def through_gateway(nth):
            *_, last = client.chat.completions.create(
                model=checkpoint.name,
                messages=question(nth),
                max_tokens=NEW_TOKENS,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
            return last.usage.completion_tokens

        # The trials take turns, so that a slow moment of the machine touches them all.
        trials = [(through_python, 1), (through_gateway, 1), (through_gateway, USERS)]
        rounds = [[speed(*trial) for trial in trials] for _ in range(REPEATS)]
        python, one, many = map(statistics.median, zip(*rounds, strict=True))
        print(f"Python API         {python:6.1f} tokens/s")
        print(f"gateway, 1 user    {one:6.1f} tokens/s   x{one / python:.2f} the Python API")
        print(f"gateway, {USERS} users  {many:6.1f} tokens/s   x{many / one:.2f} one user")


if __name__ == "__main__":
    main()
