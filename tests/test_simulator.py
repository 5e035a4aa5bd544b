from dataclasses import replace

import pytest

from tepals.cli.main import build_parser
from tepals.core.errors import InvalidRequestError
from tepals.core.records import ONLINE
from tepals.sim.answers import servers_needed, summarize
from tepals.sim.swarm import Simulation
from tepals.sim.world import GIB, HOUR, World

pytestmark = pytest.mark.slow

SMALL = World(model_blocks=16, block_bytes=GIB, servers={"gpu8": 4, "gpu16": 1}, duration=12 * HOUR)


def simulate(*words):
    args = build_parser().parse_args(["simulate", *map(str, words)])
    return args.run(args)


def test_a_run_repeats_with_its_seed_and_more_servers_work_more_often():
    few, again, many = (list(Simulation(each).run()) for each in (SMALL, SMALL, replace(SMALL, servers={"gpu8": 30})))
    assert few == again and 0 < summarize(few).availability < summarize(many).availability


def test_without_churn_the_answers_are_those_of_arithmetic():
    world = replace(SMALL, uptime=0, regions=1, duration=2 * HOUR)
    count, summary = servers_needed(world, "gpu8", 0.99)
    assert count == 4  # 5 blocks each
    assert summary.speed == pytest.approx(1 / (16 / world.throughput("gpu8") + 4 * 0.001 + 5 * 0.01))
    assert servers_needed(replace(world, block_bytes=9 * GIB), "gpu8", 0.99) is None


def test_placement_comes_within_a_tenth_of_the_bound_even_after_one_end_of_the_model_has_left():
    world = World(model_blocks=80, block_bytes=GIB, servers={"gpu8": 150, "gpu16": 100, "gpu24": 50}, uptime=0)
    simulation = Simulation(world)

    def balance():
        while (sample := simulation.tick()).moves or any(each.state != ONLINE for each in simulation.records):
            pass
        return sample.capacity / sample.bound

    assert balance() > 0.9
    for record in [record for record in simulation.records if record.end < 30][::2]:
        simulation.switch(record.peer)
    assert balance() > 0.9


def test_the_command_plots_answers_and_refuses(tmp_path, capsys, llama):
    simulate(llama, "--duration", 2, "--availability", 0.6)
    assert "8 blocks of" in (printed := capsys.readouterr().out) and "gpu80" in printed
    model = "--num_blocks", 16, "--block_size", "1GiB"
    simulate(*model, "--servers", "10,", "gpu24=2", "--duration", 2, "--plot", tmp_path / "run.svg")
    assert capsys.readouterr().out.split("\n")[-2].split()[0] == "12" and "Hours" in (tmp_path / "run.svg").read_text()
    for words, cause in (
        ((), "Give either"),
        ((*model, "--servers", "tpu=3"), "KIND=N"),
        ((*model, "--plot", "x.png"), "needs --servers"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            simulate(*words)
