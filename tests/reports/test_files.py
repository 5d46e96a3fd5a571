"""A file that is written again keeps who may read it."""

import os
import stat
import sys

import pytest

from support.inprocess import watch_script
from whynan.model.finding import Report
from whynan.reports import files, storage

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs modes")

FAULT = """
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (model(torch.ones(1, 2)) * 0).sqrt().sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_private_report_and_page_stay_private_and_new_ones_follow_the_umask(tmp_path):
    paths = tmp_path / "report.json", tmp_path / "page.html"
    storage.save_report(Report(), *paths)
    assert list(map(mode, paths)) == [0o644, 0o644]
    for path in paths:
        path.chmod(0o600)
    storage.save_report(Report(steps=5), *paths)
    assert (list(map(mode, paths)), storage.read_report(paths[0]).steps) == ([0o600, 0o600], 5)
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_a_private_capsule_and_checkpoint_stay_private(tmp_path):
    pytest.importorskip("torch")
    capsule, weights = tmp_path / "step", tmp_path / "weights.pt"
    watch_script(tmp_path, FAULT, capsule=capsule, save_on_stop=weights)
    modes = {capsule: 0o700, weights: 0o600} | dict.fromkeys(capsule.iterdir(), 0o640)
    for path, private in modes.items():
        path.chmod(private)
    finding = watch_script(tmp_path, FAULT, capsule=capsule, save_on_stop=weights).finding
    assert finding.capsule and finding.saved_state
    assert {path: mode(path) for path in modes} == modes


def test_the_new_contents_are_out_of_reach_until_they_are_whole(tmp_path):
    (tmp_path / "report").write_text("old")
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "report") as scratch:
        scratch.write_text("half")
        assert mode(scratch.parent) == 0o700
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    files.write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "real").read_text(), mode(tmp_path / "real")) == ("new", 0o600)


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(("may_chown", "expected"), [(True, (4321, 8765, 0o640)), (False, (0, 0, 0o600))])
def test_the_owner_and_the_group_stay_or_else_the_group_loses_its_rights(tmp_path, monkeypatch, may_chown, expected):
    path = tmp_path / "report"
    path.touch(0o640)
    os.chown(path, 4321, 8765)
    if not may_chown:
        monkeypatch.delattr(os, "chown")
    files.write_atomically(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == expected
