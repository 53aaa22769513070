import json

from click.testing import CliRunner

from rawconv.cli.main import main
from tests.objects.building import ptx_text


def test_the_exit_code_says_whether_a_caller_breaks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_bytes(ptx_text("k(.param .u32 n)"))
    (tmp_path / "more").write_bytes(ptx_text("k(.param .u32 n)", "j()"))
    (tmp_path / "wider").write_bytes(ptx_text("k(.param .u64 n)", "j()"))
    (tmp_path / "junk").write_bytes(b"junk")

    def diff(*args):
        return CliRunner().invoke(main, ["diff", *args], catch_exceptions=False)

    assert [diff("old", new).exit_code for new in ("old", "more", "wider", "junk")] == [0, 0, 1, 2]
    assert diff("old", "old").stdout == "No ABI changes (compared: ptx sm_80).\n"
    assert [diff("more", "wider", "--kernel", name).exit_code for name in ("j", "k", "typo")] == [0, 1, 2]
    report = json.loads(diff("old", "wider", "--json").stdout)
    assert report["breaking"]
    assert [(change["kernel"], change["kind"]) for change in report["changes"]] == [
        ("k", "resized"),
        ("k", "size changed"),
        ("j", "kernel added"),
    ]
