import contextlib
import json
from collections import Counter

import pytest
import toy_op
from toy_backend import Simulated, lane_of, run_sweep
from toy_op import BEST, Problem, latency_us
from toy_workers import CARD

from autotune.cli import main
from autotune.lookup import choices_in
from autotune.tuning.backend import Outcome, ProblemSkippedError, Status
from autotune.tuning.rig import Rig

PROBLEMS = [Problem(6400, 0), Problem(6400, 1)]
SLIPPED = PROBLEMS[1]


@pytest.fixture
def verify(store, monkeypatch, capsys):
    """Sweeps, edits the kernel, and then gives a function that verifies on a back end."""
    run_sweep(store, PROBLEMS)
    monkeypatch.setattr(toy_op.SOUND, "source", "second")
    monkeypatch.setattr("autotune.cli.verify.local_gpus", lambda: [CARD])
    monkeypatch.setattr("autotune.cli.verify.select_gpu", lambda gpu: CARD)

    def run(backend, *flags):
        rigs = contextlib.nullcontext([Rig(CARD, [lane_of(backend)])])
        monkeypatch.setattr("autotune.cli.sweep.open_rigs", lambda *_: rigs)
        status = main(["verify", "--op", "toy_op:SOUND", *flags])
        out = capsys.readouterr().out
        return status, {row["problem"]["family"]: row for row in json.loads(out)} if "--json" in flags else out

    return run


def changed(factor):
    """A back end on which SLIPPED has other timings."""
    return Simulated(
        lambda problem, config: latency_us(problem, config) * (factor(config) if problem == SLIPPED else 1)
    )


class Miscompiled(Simulated):
    async def vet(self, problem, candidate):
        return Outcome(Status.WRONG, "error 9") if (problem, candidate.config) == (SLIPPED, BEST) else Outcome()


REGRESSIONS = {
    "slower": lambda: changed(lambda config: 2 if config == BEST else 1),
    "beaten": lambda: changed(lambda config: 1 if config == BEST else 0.7),
    "fails": Miscompiled,
}


def test_winners_that_hold_become_fresh_for_a_few_trials(store, verify):
    backend = Simulated()
    status, out = verify(backend)
    assert status == 0
    assert "0 of 2 stale winners slipped" in out
    assert len(backend.screened) <= 2 * 5
    assert not any(next(choices_in(store, toy_op.SOUND, problem, CARD)).stale for problem in PROBLEMS)
    assert "No winner is stale" in verify(Simulated())[1]


@pytest.mark.parametrize("state", REGRESSIONS)
def test_only_what_slipped_is_retuned(store, verify, state):
    backend = REGRESSIONS[state]()
    status, rows = verify(backend, "--json")
    assert (status, rows[0]["state"], rows[1]["state"]) == (0, "holds", state)
    assert rows[1]["before"]["config"] == BEST != rows[1]["after"]["config"]
    assert next(choices_in(store, toy_op.SOUND, SLIPPED, CARD)).config == rows[1]["after"]["config"]
    tried = [sum(key[0] == problem for key in backend.screened) for problem in PROBLEMS]
    assert tried[0] <= 5 < 20 < tried[1]


@pytest.mark.parametrize("state", [*REGRESSIONS, "holds"])
def test_check_changes_nothing(isolated_database, verify, state):
    before = isolated_database.read_bytes()
    status, out = verify(REGRESSIONS.get(state, Simulated)(), "--check")
    assert status == (state != "holds")
    assert state in out
    assert isolated_database.read_bytes() == before


def test_a_winner_that_is_no_longer_legal_is_replaced(verify, monkeypatch):
    monkeypatch.setattr(toy_op.SOUND, "tiles", (16, 32, 128, 256))
    status, rows = verify(Simulated(), "--json")
    assert (status, rows[0]["reason"]) == (0, "its config is no longer legal")
    assert rows[0]["after"]["config"]["tile"] != 64


def test_the_summary_claims_no_retuning_that_failed_and_no_check_that_was_skipped(verify):
    class Broken(Simulated):
        async def vet(self, problem, candidate):
            if problem.family != SLIPPED.family:
                raise ProblemSkippedError("too large")
            return Outcome(Status.WRONG, "error 9")

    status, out = verify(Broken())
    assert status == 1
    assert "1 of 2 stale winners slipped, and 1 could not be checked. Retuning found a winner for 0 of 1" in out


def test_check_does_not_pass_where_nothing_could_be_checked(verify):
    class Full(Simulated):
        async def screen(self, problem, candidate, best_us):
            raise ProblemSkippedError("no memory is free")

    status, out = verify(Full(), "--check")
    assert status == 2
    assert "2 could not be checked" in out


def test_check_does_not_pass_with_nothing_to_check(isolated_database, capsys):
    assert main(["verify", "--check", "--gpu", "sm80"]) == 2
    assert "no winner to check" in capsys.readouterr().err
    assert not isolated_database.exists()


def test_an_empty_database_is_not_created(isolated_database, capsys):
    assert main(["verify", "--gpu", "sm80"]) == 0
    assert "There is no winner" in capsys.readouterr().out
    assert not isolated_database.exists()


def test_check_does_not_pass_where_a_stale_winners_card_is_missing(verify, monkeypatch):
    monkeypatch.setattr("autotune.cli.verify.local_gpus", list)
    status, rows = verify(Simulated(), "--check", "--json")
    assert (status, rows[0]["state"], rows[0]["reason"]) == (2, "unchecked", "verify it on Toy card")


@pytest.mark.parametrize("flags", [(), ("--check",)])
def test_a_winner_with_the_same_fingerprint_is_restamped_and_only_the_other_is_timed(store, verify, monkeypatch, flags):
    class Fingerprinting(Simulated):
        edited = None

        async def fingerprint(self, problem, config):
            return "other" if problem == self.edited else "same"

    run_sweep(store, PROBLEMS, backend := Fingerprinting())
    monkeypatch.setattr(toy_op.SOUND, "source", "third")
    backend.edited, backend.screened, targets = SLIPPED, Counter(), []

    def local_rigs(op, gpus):
        targets.append(gpus[0].target)
        return contextlib.nullcontext([Rig(gpus[0], [lane_of(backend)])])

    monkeypatch.setattr("autotune.tuning.restamping.local_rigs", local_rigs)
    status, rows = verify(backend, "--json", *flags)
    assert (status, rows[0]["state"], rows[1]["state"]) == (0, "unchanged", "holds")
    assert {key[0] for key in backend.screened} == {SLIPPED}
    assert targets == [CARD.target]
    assert next(choices_in(store, toy_op.SOUND, PROBLEMS[0], CARD)).stale == bool(flags)
