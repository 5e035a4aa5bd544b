import pytest

from tepals.cli.main import build_parser

CLEAN = """\
model: some/model
block_indices: 1:10
initial_peers:
  - /ip4/127.0.0.1/tcp/1/p2p/A
  - /ip4/127.0.0.1/tcp/2/p2p/B
public_name: 猫 no. 007
torch_dtype: float16
new_swarm: true
port: 31337
token:
"""
FLAGS = [
    *("some/model", "--block_indices", "1:10", "--public_name", "猫 no. 007", "--torch_dtype", "float16"),
    *("--new_swarm", "--port", "31337", "--initial_peers", "/ip4/127.0.0.1/tcp/1/p2p/A", "/ip4/127.0.0.1/tcp/2/p2p/B"),
]
SAVED = {
    "clean": CLEAN.encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "dashes": CLEAN.replace("_", "-").replace("port", "--port").encode(),
    "capitals": CLEAN.replace("true", "Yes").replace("float16", "Float16").replace("port", "Port").encode(),
    "Petals' name": CLEAN.replace("model:", "converted_model_name_or_path:").encode(),
}


def parse(*words):
    return vars(build_parser().parse_args(["serve", *map(str, words)])) | {"config": None}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_config_file_is_the_same_as_its_flags(tmp_path, content):
    (path := tmp_path / "config.yml").write_bytes(content)
    assert parse("-c", path) == parse(*FLAGS)
    assert parse("other", "--port", "7", "-c", path) == parse(*FLAGS) | {"model": "other", "port": 7}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("num_block: 3", "try num_blocks"),
        ("num_blocks: three", "'three' is not a whole number"),
        ("num_blocks: [1, 2]", "num_blocks to '1 2'"),
        ("num_blocks:3", "a space after the colon"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("port:\n  number: 1", "no nesting"),
        ("new_swarm: maybe", "true, yes"),
        ("torch_dtype: int8", "bfloat16"),
        ("port: [1", "not valid YAML"),
    ],
)
def test_a_mistake_in_it_gets_one_line(tmp_path, capsys, content, cause):
    (path := tmp_path / "config.yml").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        parse("-c", path)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_int4_is_another_name_for_nf4(tmp_path):
    (path := tmp_path / "config.yml").write_text("quant_type: INT4\n")
    assert parse("-c", path) == parse("--quant_type", "int4") == parse("--quant_type", "nf4")
    assert build_parser().parse_args(["simulate", "--quant_type", "int4"]).quant_type == "nf4"
