"""`[tool.whynan]` in pyproject.toml."""

import os
import re

import pytest

from support.programs import ROOT, WHYNAN, execute, write_script
from whynan.model.errors import InputError
from whynan.model.options import Options
from whynan.runtime import settings


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WHYNAN_FOLDER", raising=False)
    return lambda text, encoding="utf-8": (tmp_path / "pyproject.toml").write_bytes(text.encode(encoding))


def test_the_manuals_table_gives_the_options(write, tmp_path):
    write(re.search(r"```toml\n(.*?)```", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), re.S)[1])
    paths = (str(tmp_path / "sweeps"), str(tmp_path / "tools/lr_*.py"))
    assert settings.options() == Options("skip", ignore_paths=paths, ignore_causes=("divergence",))
    assert settings.options(on_nan="stop", max_failures=None).on_nan == "stop"


def test_the_nearest_table_counts_and_its_paths_start_from_its_folder(write, tmp_path, monkeypatch):
    write('[tool.whynan]\nproject = "lib"\nmax_failures = 3')
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/pyproject.toml").write_text('[project]\ndependencies = ["whynan"]')
    monkeypatch.chdir(tmp_path / "lib")
    assert settings.options() == Options(max_failures=3, project=(str(tmp_path / "lib"),))


@pytest.fixture
def strangers(write, tmp_path, monkeypatch):
    """Work in a folder below a pyproject.toml that another user owns."""
    if not hasattr(os, "geteuid"):
        pytest.skip("needs files that have owners")
    write("[tool.whynan]\nstrict = true")
    path = tmp_path / "pyproject.toml"
    if os.geteuid() == 0:
        os.chown(path, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.delenv("SUDO_UID", raising=False)
    return path


def test_another_users_table_is_passed_over_and_that_is_said_once(strangers, capsys):
    assert settings.options() == settings.options() == Options()
    assert capsys.readouterr().err == (
        f"whynan: [tool.whynan] in {strangers} is not used, as the file belongs to another user. "
        f"If you trust it, set WHYNAN_TRUST={strangers.parent}\n"
    )


@pytest.mark.parametrize("text", ["[tool.other]", "[tool.whynan"])
def test_another_users_file_with_no_sound_table_is_passed_over_in_silence(strangers, text, capsys):
    strangers.write_text(text)
    assert (settings.options(), capsys.readouterr().err) == (Options(), "")


def test_another_users_table_counts_once_its_folder_is_trusted(strangers, monkeypatch):
    monkeypatch.setenv("WHYNAN_TRUST", os.pathsep.join(["/elsewhere", f"{strangers.parent}/"]))
    assert settings.options().strict


def test_under_sudo_the_callers_table_counts(strangers, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("SUDO_UID", str(strangers.stat().st_uid))
    assert settings.options().strict


def test_a_file_saved_on_windows_reads_the_same(write):
    write("# réglages\r\n[tool.whynan]\r\nstrict = true\r\n", "utf-8-sig")
    assert settings.options().strict


def test_a_broken_file_that_is_not_about_whynan_is_left_alone(write):
    write("[tool.other")
    assert settings.options() == Options()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ignore-path = []", "unknown key 'ignore-path'. Did you mean ignore-paths?"),
        ("colour = 1", "unknown key 'colour'. Choose from: ignore-paths, "),
        ('on-nan = "pray"', "must be one of stop, skip, sanitize, rollback, continue, not 'pray'"),
        ('on-nan = "skip"\non_nan = "stop"', "sets on_nan twice"),
        ("max-failures = 0", "max-failures in [tool.whynan] of"),
        ('max-failures = "3"', "a number of at least 1, not '3'"),
        ("max-failures = true", "a number of at least 1, not True"),
        ('strict = "no"', "must be true or false, not 'no'"),
        ("json = true", "must be a path, not True"),
        ("ignore-paths = [1]", "must be a list of names in quotes, not [1]"),
        ('ignore-causes = ["log_of_zero"]', "'log_of_zero', which is not a cause. Did you mean log-of-zero?"),
        ('project = ["absent"]', "absent, which is not a folder"),
        ("on-nan = skip", "not valid TOML (Invalid value (at line 2"),
        ("#" * 2**20, "larger than 1 MB"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_key_or_value_is_named(line, words, write):
    write(f"[tool.whynan]\n{line}")
    with pytest.raises(InputError, match=re.escape(words)) as refusal:
        settings.options()
    assert "pyproject.toml" in str(refusal.value)


def test_another_encoding_is_refused_rather_than_passed_over(write):
    write("[tool.whynan]\nstrict = true", "utf-16")
    with pytest.raises(InputError, match="must be saved as UTF-8"):
        settings.options()


def test_run_takes_its_defaults_from_the_table_and_flags_overrule_it(write, tmp_path):
    write('[tool.whynan]\nstrict = true\njson = "found.json"')
    assert execute([WHYNAN, "run", "--", "true"], tmp_path).status == 2
    assert (tmp_path / "found.json").exists()
    assert execute([WHYNAN, "run", "--no-strict", "--", "true"], tmp_path).status == 0


def test_run_refuses_a_wrong_table_before_the_program_starts(write, tmp_path):
    write("[tool.whynan]\nstrickt = true")
    outcome = execute([WHYNAN, "run", write_script(tmp_path, "print('started')")], tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "'strickt'" in outcome.stderr and "Traceback" not in outcome.stderr
