"""`make gpu-check` installs nothing, so it must do with the packages that it finds."""

from pathlib import Path

from benchmarks import gpu_check


def test_only_files_that_need_a_missing_package_are_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tests").mkdir()
    Path("tests/test_plain.py").write_text("import numpy as np\nfrom scipy.sparse import eye\n")
    Path("tests/test_tables.py").write_text("import numpy\nfrom no_such_package.io import read\n")
    command = next(check.command for check in gpu_check._checks() if check.name == "tests")
    assert "--ignore=tests/test_tables.py" in command
    assert "--ignore=tests/test_plain.py" not in command
    assert "it needs no_such_package." in capsys.readouterr().out
