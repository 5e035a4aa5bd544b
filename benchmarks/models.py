"""Tries every causal language model in transformers, at tiny size, and rewrites the table in docs/models.md.

Each is served by two real servers, and compared with the unsplit model. Run it as `python -m benchmarks.models`.
"""

import argparse
import os
import re
import resource
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tepals.core.errors import CheckpointError
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.families import tiny
from tepals.model.families.introspect import as_language_model, building
from tepals.model.families.verify import check_config, family_of
from tests.families import assert_splits_exactly, save_tiny
from tests.swarm import Swarm, wait_until

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEADING = "| Architecture | Result |\n|---|---|\n"
MEMORY_CAP = 6 << 30


def prepare(name, folder):
    """Returns what `save_tiny` does, or raises why it cannot."""
    try:
        with building():
            config = CONFIG_MAPPING[name]()
    except Exception as error:
        raise tiny.NoTinyModelError(f"its default config is not valid ({type(error).__name__})") from None
    check_config(as_language_model(config))
    try:
        return save_tiny(folder, config)
    except CheckpointError:
        raise
    except Exception as error:
        raise tiny.NoTinyModelError(f"a tiny model cannot be saved and loaded ({tiny.describe(error)})") from None


def try_out(name, address, folder):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    try:
        source, local = prepare(name, folder / "model")
        family, depth = family_of(Checkpoint(source)), Checkpoint(source).config().num_hidden_layers
    except CheckpointError as error:
        cause = error.__cause__ if isinstance(error.__cause__, CheckpointError) else error
        print(f"\nVERDICT {'no tiny config' if isinstance(cause, tiny.NoTinyModelError) else 'refused'}: {cause}")
        return
    print(f"\nREADY {depth}", flush=True)
    wait_until((folder / "served").exists, "the servers")
    swarm = Swarm(folder)
    swarm.address = address
    try:
        assert_splits_exactly(swarm.client(source, route_timeout=5), local)
    except AssertionError as error:
        print(f"\nVERDICT WRONG: {tiny.describe(error)}")
    else:
        path = "fast path" if family.cache == "paged" else "plain path"
        print(f"\nVERDICT exact, {path}{'' if family.pads else ': padding is refused'}")


def verdict_on(name, address):
    with TemporaryDirectory() as scratch:
        swarm, folder = Swarm(scratch), Path(scratch)
        swarm.address = address
        try:
            trial = swarm.spawn(try_out, name, address, folder)
            if depth := int(trial.wait_for(r"READY (\d+)\n|VERDICT")[1] or 0):
                swarm.serve(folder / "model", *([f"0:{depth // 2}"] if depth > 1 else []), f"{depth // 2}:{depth}")
                (folder / "served").touch()
            verdict = trial.wait_for(r"VERDICT (.*)\n")[1]
            trial.exit_code()
        except AssertionError as error:
            verdict = "FAILS: " + str(error).strip().rpartition("\n")[2][:200]
        finally:
            for peer in swarm.peers:
                peer.kill()
    print(name, verdict, file=sys.stderr)
    return re.sub(r"no tiny model could be built from its config \((.*)\)", r"\1", verdict).replace("|", "/")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, keeping the other rows")
    chosen = parser.parse_args().names
    names = chosen or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "llava", "mistral3"})
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        os.environ["TEPALS_CACHE"] = scratch  # so that no verdict is remembered from older code
        with Swarm(scratch) as swarm, ThreadPoolExecutor(os.cpu_count()) as pool:
            found = dict(zip(names, pool.map(partial(verdict_on, address=swarm.address), names), strict=True))
    text, _, table = PAGE.read_text().partition(HEADING)
    rows = (dict(re.findall(r"\| `(.*?)` \| (.*) \|", table)) if chosen else {}) | found
    PAGE.write_text(text + HEADING + "".join(f"| `{name}` | {rows[name]} |\n" for name in sorted(rows)))
    totals = Counter(verdict.partition(":")[0] for verdict in rows.values())
    print(dict(totals))
    sys.exit(bool(totals["WRONG"] or totals["FAILS"]))


if __name__ == "__main__":
    main()
