"""Files that an earlier release wrote, or read, still open. Captures and caches have more tests beside their code."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv import storage
from rawconv.cli.main import main
from rawconv.kernels import sources
from rawconv.kernels.family import Source
from rawconv.tuning import search

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "formats"


@pytest.fixture
def stored_cache(monkeypatch):
    """The fixtures as the cache, where every key is "entry"."""
    monkeypatch.setenv("RAWCONV_CACHE", str(FIXTURES))
    monkeypatch.delenv("RAWCONV_NO_COMPILE", raising=False)
    monkeypatch.setattr(storage, "cache_key", lambda *parts: "entry")


@pytest.mark.parametrize("version", [1, 2])
def test_a_capture_replays(version):
    assert rc.replay(FIXTURES / f"capture-v{version}.rcap", device="cpu").comparisons


def test_a_problem_file_gives_the_same_problems():
    result = CliRunner().invoke(main, ["conv", str(FIXTURES / "problems-v1.json"), "--dry-run", "--json"])
    stem = rc.ConvProblem(8, 3, 64, (224, 224), (7, 7), stride=2, pad_left=3, pad_right=3, layout="nhwc", bias=True)
    expected = {
        "stem": stem,
        "causal": rc.ConvProblem(
            1, 16, 16, (100,), (4,), pad_left=3, pad_right=0, groups=16, dtype="bf16", activation="silu"
        ),
        "shift": rc.ShiftProblem(8, 2, 4, (5, 5), (-1, 1), (0, 1), border="unshifted"),
        "product": rc.GemmProblem(4, 8, 16, trans_b=True, dtype="tf32"),
    }
    found = {entry["name"]: entry["problem"] for entry in json.loads(result.stdout)}
    assert found == json.loads(json.dumps({name: problem.to_dict() for name, problem in expected.items()}))


def test_a_cached_variant_is_read(stored_cache):
    code = sources.prepare(Source("never_built", "portable/copy.cu", "sm_80"), rc.Device("cpu").info)
    assert list(code.images[0].kernels) == ["variant"]


def test_the_winner_of_a_search_is_read(stored_cache):
    assert search.remembered(rc.Device("cpu"), "key", {"block": [64, 128, 256]}) == {"block": 128}


def test_the_manual_lists_every_fixture():
    page = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    assert [path.name for path in FIXTURES.iterdir() if f"`{path.name}" not in page] == []
