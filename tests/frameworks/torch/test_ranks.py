"""One launch of three ranks runs every scenario in programs/on_ranks.py."""

import json
import re
import sys
from pathlib import Path

import pytest

from support.programs import execute

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).parent / "programs/on_ranks.py"
SOURCE = PROGRAM.read_text(encoding="utf-8")
STYLES = re.findall(r"\w+", SOURCE.split("STYLES = [")[1].split("]")[0])
HOLD_PARTS = ("fsdp1", "fsdp1_original_parameters", "pipeline")
CAUSES = {"forward": "log-of-zero", "backward": "singular-gradient"}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each scenario, what each rank saw."""
    folder = tmp_path_factory.mktemp("ranks")
    outcome = execute([sys.executable, str(PROGRAM)], folder)
    assert outcome.status == 0, outcome.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def the_finding(ranks):
    """The one finding, which every rank holds."""
    (finding,) = ranks[0]["report"]["findings"]
    assert all(rank["report"]["findings"] == [finding] for rank in ranks)
    return finding


def origin(finding):
    return finding["cause"], finding["step"], finding["rank"], finding["received_by"]


def end_alike_and_finite(ranks):
    return all(rank["finite"] and rank["weights"] == ranks[0]["weights"] for rank in ranks)


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_run_is_silent_and_bit_identical(seen, style):
    for plain, watched in zip(seen[f"{style} None None"], seen[f"{style} None stop"], strict=True):
        assert watched["weights"] == plain["weights"]
        assert (watched["report"]["findings"], watched["report"]["warnings"]) == ([], [])
        assert watched["report"]["steps"] >= 2


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("style", [style for style in STYLES if style != "join"])
def test_all_ranks_name_the_origin_and_skip_the_step(seen, style, fault):
    ranks = seen[f"{style} {fault} skip"]
    assert all(rank["finite"] for rank in ranks) if style in HOLD_PARTS else end_alike_and_finite(ranks)
    assert [rank["report"]["steps"] for rank in ranks] == [5, 5, 5]
    if (style, fault) == ("scaler", "backward"):
        assert ranks[1]["report"]["findings"] == []  # the scaler's own skip
        return
    finding = the_finding(ranks)
    assert origin(finding) == (CAUSES[fault], 3, 1, [0, 2])
    assert finding["location"]["source"].endswith(f"# origin: {fault}")
    assert finding["module"].lower() == "block"


@pytest.mark.parametrize("fault", CAUSES)
def test_under_join_the_ranks_that_still_train_skip_together(seen, fault):
    ranks = seen[f"join {fault} skip"]
    assert end_alike_and_finite(ranks)
    assert origin(the_finding(ranks[1:2])) == (CAUSES[fault], 3, 1, [])
    assert "may be another rank's" in the_finding(ranks[:1])["notes"][0]


@pytest.mark.parametrize("style", ["ddp", "fsdp", "by_hand"])
def test_the_other_policies(seen, style):
    stopped, went_on, sanitized = (seen[f"{style} forward {policy}"] for policy in ("stop", "continue", "sanitize"))
    assert all(rank["stopped"] and rank["report"]["steps"] == 3 for rank in stopped)
    assert (the_finding(went_on)["count"], went_on[0]["finite"]) == (3, False)
    assert the_finding(sanitized)["action"] == "skip" and end_alike_and_finite(sanitized)


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
def test_all_ranks_roll_back_from_a_divergence(seen, wrapper):
    ranks = seen[f"diverging {wrapper}"]
    assert (the_finding(ranks)["cause"], the_finding(ranks)["action"]) == ("divergence", "rollback")
    assert end_alike_and_finite(ranks)


def test_a_loss_that_only_one_rank_sees_is_skipped_by_all(seen):
    assert origin(the_finding(seen["loss_only"])) == ("log-of-zero", 3, 1, [0, 2])
    assert end_alike_and_finite(seen["loss_only"])


def test_an_overflow_in_the_all_reduce_is_blamed_on_no_line(seen):
    finding = the_finding(seen["sum_overflows"][:1])
    assert (finding["cause"], finding["op"]) == ("unknown", None)
    assert "The sum over the ranks may have overflowed" in finding["notes"][0]


def test_weights_that_do_not_fit_on_one_rank_give_a_coarser_finding(seen):
    finding = the_finding(seen["too_large"])
    assert origin(finding) == ("unknown", 3, 1, [0, 2])
    assert "would not fit" in finding["notes"][0]
    assert end_alike_and_finite(seen["too_large"])


def test_a_rank_whose_diagnosis_fails_stays_in_step(seen):
    ranks = seen["failing_diagnosis"]
    assert origin(the_finding(ranks)) == ("singular-gradient", 3, 1, [0, 2])
    assert "ZeroDivisionError" in ranks[0]["report"]["warnings"][0]


def test_ranks_that_are_not_watched_are_not_waited_for(seen):
    ranks = seen["rank 0 alone is watched"]
    assert end_alike_and_finite(ranks)
    assert "no word came from 2 of 3 ranks in step 0" in ranks[0]["report"]["warnings"][0]


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
def test_a_rank_that_leaves_out_its_own_update_is_heard(seen, wrapper):
    ranks = seen[f"own guard {wrapper}"]
    assert origin(the_finding(ranks)) == ("log-of-zero", 3, 1, [0, 2])
    assert end_alike_and_finite(ranks) and not ranks[0]["report"]["warnings"]


@pytest.mark.parametrize(("style", "meetings"), [("ddp", 0), ("fsdp", 6)])
def test_the_programs_group_is_never_used_and_healthy_replicas_never_meet(seen, style, meetings):
    plain, _ = seen[f"messages {style} None None"][0]["result"]
    assert seen[f"messages {style} None stop"][0]["result"] == [plain, meetings]
    assert seen[f"messages {style} forward skip"][0]["result"][0] == plain


def test_weights_that_are_streamed_give_the_same_finding(seen):
    whole, streamed = (the_finding(seen[f"{style} forward skip"]) for style in ("fsdp", "fsdp_streamed"))
    assert streamed["why"] == whole["why"]
