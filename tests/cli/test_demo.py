"""`tepals demo` as a user meets it: installed from a wheel or from git, piped, and in a terminal."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from functools import partial
from pathlib import Path

import httpx2
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests import simulated_device
from tests.models import SMOL, local_model
from tests.needs import need_program
from tests.swarm import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def local_reply(source, question, **options):
    tokenizer = AutoTokenizer.from_pretrained(source)
    turns = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    new = local_model(source).generate(**prompt, **options)[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def pipe_in(path, peers):
    sys.stdin, os.environ["TEPALS_INITIAL_PEERS"] = path.open(), peers


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def descriptor(pid, number):
    return Path(f"/proc/{pid}/fd/{number}").readlink()


def test_installed_from_git_by_way_of_a_wheel_it_answers_each_piped_line(tmp_path, monkeypatch):
    """Dependencies come from this environment, to keep the test short. Tepals itself comes only from the wheel."""
    need_program("git")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    repository, venv = tmp_path / "repository", tmp_path / "venv"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        run("git", *words.split(), cwd=repository)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"git+file://{repository}")
    (wheel,) = tmp_path.glob("*.whl")
    assert (
        "Provides-Extra: all"
        in zipfile.Path(wheel, f"tepals-{wheel.name.split('-')[1]}.dist-info/METADATA").read_text()
    )
    pages = {str(path.relative_to(ROOT / "src")) for path in ROOT.glob("src/tepals/*/static/*")}
    assert pages and pages <= set(zipfile.ZipFile(wheel).namelist())
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", f"{wheel}[all]")
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(venv) in run(venv / "bin/python", "-c", "import tepals; print(tepals.__file__)", cwd=tmp_path).stdout

    (temporary := tmp_path / ("too long for a socket " * 5)).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    done = run(venv / "bin/tepals", "demo", "--max_new_tokens", "12", input="Hello!\n\nAnd goodbye.\n", cwd=tmp_path)
    assert done.stdout.startswith(local_reply(SMOL, "Hello!", max_new_tokens=12) + "\n")
    assert len(re.findall(r"tokens/s .* 0:10 on \S+ → 10:20 on \S+ → 20:30 on \S+\n", done.stderr)) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in re.findall(r"Server (\d+)", done.stderr))
    assert "resource_tracker" not in done.stderr
    assert not list(temporary.glob("pymp-*"))


@pytest.fixture(scope="module")
def served(shared, babbler):
    shared.serve(babbler, "0:8")
    return shared


@pytest.mark.parametrize(("flags", "options"), [([], {}), (["--temperature", "0"], {"do_sample": False})], ids=str)
def test_chat_samples_as_the_generation_config_says_unless_flags_differ(served, babbler, tmp_path, flags, options):
    (question := tmp_path / "question").write_text("Hi\n")
    words = ["chat", babbler, "--seed", "5", "--max_new_tokens", "10", *flags]
    chat = served.command(*words, sabotage=partial(pipe_in, question, served.address))
    local_model(babbler)
    torch.manual_seed(5)
    assert (
        chat.exit_code() == 0 and f"\n{local_reply(babbler, 'Hi', max_new_tokens=10, **options)}\n10 tokens" in chat.log
    )


def on_simulated_device(question, peers):
    pipe_in(question, peers)
    simulated_device.install_for_client()


def test_chat_runs_its_head_on_the_device_and_draws_as_on_a_cpu(served, babbler, tmp_path):
    (question := tmp_path / "question").write_text("Hi\n")
    words = ["chat", babbler, "--seed", "5", "--max_new_tokens", "10", "--device", "sim:0"]
    chat = served.command(*words, sabotage=partial(on_simulated_device, question, served.address))
    local_model(babbler)
    torch.manual_seed(5)
    assert chat.exit_code() == 0, chat.log
    assert f"\n{local_reply(babbler, 'Hi', max_new_tokens=10)}\n10 tokens" in chat.log


@pytest.mark.parametrize("words", [["chat"], ["gateway", "--port", "0"]], ids=lambda words: words[0])
def test_a_client_names_a_device_that_it_cannot_use(shared, babbler, words):
    client = shared.command(*words, babbler, "--initial_peers", shared.address, "--device", "cuda:99")
    assert client.exit_code() == 1 and "'cuda:99' cannot be used" in client.log.splitlines()[-1]


def test_chat_names_a_missing_tokenizer(shared, llama):
    chat = shared.command("chat", llama, "--initial_peers", shared.address)
    assert chat.exit_code() == 1 and "tokenizer" in chat.log.splitlines()[-1]


def test_ctrl_c_in_a_terminal_leaves_no_process(babbler, tmp_path):
    need_program("tmux")

    def tmux(*words):
        return run("tmux", "-S", tmp_path / "tmux", *words).stdout

    def screen_has(text):
        wait_until(lambda: text in tmux("capture-pane", "-p", "-J", "-S", "-"), text)

    demo = shlex.join([sys.executable, "-m", "tepals", "demo", babbler, "--servers", "2", "--max_new_tokens", "4000"])
    tmux("new-session", "-d", f"trap : INT; {demo}; echo exit code $?; read _")
    try:
        screen_has("Ctrl-D quits")
        family = psutil.Process(int(tmux("display-message", "-p", "#{pane_pid}"))).children(recursive=True)
        assert len(family) >= 12  # a chat, a bootstrap node, two servers, a monitor and a gateway, with daemons
        server = int(re.search(r"Server (\d+)", tmux("capture-pane", "-p", "-J", "-S", "-"))[1])
        assert descriptor(server, 0) == Path(os.devnull)
        assert psutil.Process(server).terminal() is None
        folder = descriptor(server, 1).parent
        monitor = re.search(r"Health monitor: (\S+)", tmux("capture-pane", "-p", "-J", "-S", "-"))[1]
        wait_until(lambda: '"healthy"' in httpx2.get(f"{monitor}/api/v1/state").text, "the monitor")
        gateway = re.search(r"OpenAI API: (\S+)", tmux("capture-pane", "-p", "-J", "-S", "-"))[1]
        assert httpx2.post(f"{gateway}/completions", json={"max_tokens": 1}, timeout=60).json()["choices"]
        tmux("send-keys", "Hello", "Enter")
        wait_until(lambda: len(tmux("capture-pane", "-p", "-S", "-").partition("> Hello")[2].split()) > 5, "a reply")
        tmux("send-keys", "C-c")
        screen_has("exit code 130")
        wait_until(lambda: not alive(family), "the swarm to stop")
        assert "Traceback" not in tmux("capture-pane", "-p", "-S", "-")
        assert not folder.exists()
    finally:
        tmux("kill-server")


def test_the_swarm_ends_even_if_the_demo_is_killed(babbler):
    command = [sys.executable, "-m", "tepals", "demo", babbler, "--servers", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
        server = next(found[1] for line in demo.stderr if (found := re.match(r"Server (\d+)", line)))
        folder = descriptor(server, 1).parent
        assert any(line.startswith("Route:") for line in demo.stderr)
        family = psutil.Process(demo.pid).children(recursive=True)
        demo.kill()
    wait_until(lambda: not alive(family), "the servers and daemons to stop")
    assert not folder.exists()


def test_ctrl_c_while_the_swarm_starts_prints_no_traceback(babbler):
    command = [sys.executable, "-m", "tepals", "demo", babbler]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit ignoring it
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": heed_ctrl_c}
    with subprocess.Popen(command, **options) as demo:

        def importing():
            children = psutil.Process(demo.pid).children()
            return any("libtorch" in region.path for child in children for region in child.memory_maps())

        wait_until(importing, "the fork server to import torch")
        os.killpg(demo.pid, signal.SIGINT)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == 130


def test_where_forking_is_unsafe_children_are_spawned_and_a_crashed_one_leaves_no_daemon():
    script = """
import os, psutil
from tepals.cli import local_swarm
local_swarm._START_METHOD = "spawn"
with local_swarm.LocalSwarm() as swarm:
    swarm.start_bootstrap()
    (node,) = swarm._children
    (daemon,) = psutil.Process(node.pid).children()
    os.kill(node.pid, 9)
print(daemon.pid, node.log.parent, flush=True)
os._exit(0)
"""
    done = run(sys.executable, "-c", script)
    daemon, folder = done.stdout.split()
    wait_until(lambda: not alive(p for p in psutil.process_iter() if p.pid == int(daemon)), "the daemon to stop")
    assert not Path(folder).exists()
    assert done.stderr == ""
