"""Training under torchrun, on two CPU ranks. One launch of ranks.py serves every test."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import ranks
import torch
from faults import torchrun

import divnorm as dn
from divnorm.errors import RunError, described
from divnorm.training import loop as training
from divnorm.training.ranks import Ranks, _unused_part

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def launch(folder):
    dn.train(ranks.network(), ranks.task(), **ranks.BUDGET | {"epochs": 1}, checkpoint=folder / "from-one-process")
    return subprocess.run(torchrun(ranks.__file__, folder), capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def both(folder, launch):
    assert (folder / "rank-1.pt").exists(), launch.stderr
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.fixture(scope="module")
def one():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "STEPS_PER_ROW", 3)
        return ranks.watched(ranks.network())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_gradients_weights_and_history_are_those_of_one_process(both, one):
    assert len(one["gradients"]) == 6
    for part in "gradients", "weights", "history":
        assert_close(both[0]["plain"][part], one[part])
        assert_equal(both[1]["plain"][part], both[0]["plain"][part])


def test_the_ranks_split_each_batch_and_have_their_own_dropout(both, one):
    first, second = (own["plain"]["frames"] for own in both)
    for step in 0, 1, 3, 4:
        assert (len(first[step]), len(second[step])) == (4, 3)
        assert_equal(torch.cat([first[step], second[step]]), one["frames"][step])
    first, second = (own["noisy"]["masks"][0] for own in both)
    assert 0.3 < (first != second).double().mean() < 0.7


def test_a_lazy_layer_is_named_and_a_small_batch_is_not_split(both):
    assert all("Call the model once" in own["lazy"] and own["small batch"] is None for own in both)


def test_only_one_rank_writes(both, one):
    assert both[0]["written"].count("checkpoint") == 3
    assert "checkpoint" not in both[1]["written"]
    assert (both[0]["written"] + both[1]["written"]).count("model") == 1
    assert_close([own["loaded"] for own in both], [one["weights"]] * 2)


def test_with_dropout_and_batch_norm_the_ranks_agree_and_resume_exactly(both):
    assert len(both[0]["noisy resumed"]["gradients"]) == 3
    for own in both:
        assert_equal(own["noisy"]["weights"], both[0]["noisy"]["weights"])
        assert_equal(own["noisy resumed"]["weights"], both[0]["noisy"]["weights"])


def test_training_resumes_with_another_number_of_ranks(both, one, folder):
    for resumed in both[1]["resumed"], ranks.watched(ranks.network(), checkpoint=folder / "from-two-processes"):
        assert_close(resumed["gradients"], one["gradients"][3:])
        assert_close(resumed["weights"], one["weights"])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("not finite", "step 5 of 6: the loss is nan"),
        ("error", "ZeroDivisionError: division by zero"),
        ("other training", "seed was 0 and is now 1"),
        ("other arguments", "pass ddp=False"),
        ("other layers", "layers was"),
    ],
)
def test_a_failure_on_one_rank_is_raised_on_both(case, words, both):
    assert [words in own[case] for own in both] == [True, True]


def test_a_model_can_be_trained_after_an_error(both, one):
    assert_close(both[0]["after the error"]["gradients"], one["gradients"])


def test_an_error_in_the_backward_pass_ends_the_launch(launch):
    assert launch.returncode == 1
    assert "JSONDecodeError" in launch.stderr


def test_one_rank_can_train_alone(both, one):
    assert_close(both[1]["alone"]["gradients"], one["gradients"])


def test_a_study_is_written_and_reported_once(both, folder, launch):
    (code, written), other = (own["study"] for own in both)
    assert (code, written[-1], other) == (0, "report.html", (0, []))
    assert launch.stdout.count("Report: ") == launch.stderr.count("holds a different run") == 1
    assert [own["refused"] for own in both] == [1, 0]


def test_restarted_ranks_find_each_other_and_nothing_of_the_dead_ones():
    store = torch.distributed.HashStore()
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(partial(_unused_part, store, size=3), range(3)))
        assert [part.add("address", 1) for part in parts] == [1, 2, 3]


@pytest.mark.parametrize(("local_rank", "visible", "expected"), [(3, 4, 3), (3, 1, 0)])
def test_a_rank_takes_its_own_gpu(local_rank, visible, expected, monkeypatch):
    team, chosen = Ranks(), []
    team.size = 4
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert team.own_device(torch.device("cuda", 0)) == torch.device("cuda", expected)
    assert team.own_device(torch.device("cpu")).type == "cpu"
    assert chosen == [expected]


@pytest.mark.parametrize("error", [OSError(), RunError(""), MemoryError()])
def test_an_error_without_a_message_is_not_lost(error, monkeypatch):
    def fail():
        raise error

    with pytest.raises(type(error)):
        Ranks().from_leader(fail)
    monkeypatch.setattr(Ranks, "gather", lambda _, own: [own, described(error)])
    with pytest.raises(RunError, match=f"On rank 1: {type(error).__name__}$"):
        Ranks().agree(None)
