"""The benchmarks' own arithmetic and bookkeeping. Nothing here is timed."""

import json
import sys
from unittest import mock

import gymnasium
import jax
import numpy as np
import pytest

from benchmarks import accelerator, compiled
from benchmarks.speed import busy, jax_envs, jax_pendulum

PROGRAM = """
%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %add = f32[] add(%a, %a)
}

%fused (x: f32[4]) -> f32[4] {
  %x = f32[4] parameter(0)
  %tanh = f32[4] tanh(%x)
  ROOT %negate = f32[4] negate(%tanh)
}

%test (x: f32[4]) -> pred[] {
  %x.1 = f32[4] parameter(0)
  ROOT %compare = pred[] fusion(%x.1), kind=kLoop, calls=%fused
}

%body (x: f32[4]) -> f32[4] {
  %x.2 = f32[4] parameter(0)
  %kernel = f32[4] fusion(%x.2), kind=kLoop, calls=%fused
  %start = bf16[4] all-reduce-start(%kernel), to_apply=%sum
  ROOT %done = bf16[4] all-reduce-done(%start)
}

%side (x: f32[4]) -> f32[4] {
  %x.3 = f32[4] parameter(0)
  ROOT %copy = f32[4] copy(%x.3)
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %x.4 = f32[4] parameter(0)
  %view = f32[2,2] bitcast(%x.4)
  %product = (f32[4], s8[0]) custom-call(%view), custom_call_target="__cublas$gemm"
  %loop = f32[4] while(%x.4), condition=%test, body=%body, config={"known_trip_count":{"n":"10"}}
  %open = f32[4] while(%loop), condition=%test, body=%side
  %summed = f32[4] all-reduce(%open), to_apply=%sum
  ROOT %choice = f32[4] conditional(%summed), branch_computations={%side, %side}
}
"""


def test_a_launch_counts_once_for_each_trip_of_its_loops():
    assert compiled.count([mock.Mock(as_text=lambda: PROGRAM)]) == {
        "launches": 1 + 10 * 2 + 2 + 1 + 2,
        "host_round_trips": 2,
        "collectives": 11,
        "collectives_in_loops": 10,
        "bfloat16_sums": 10,
    }


def test_the_busy_share_counts_overlapping_kernels_once_and_leaves_out_the_first_third():
    spans = [(0, 1), (2, 4), (5, 7), (6, 6.5), (6, 8), (8.5, 9)]
    assert busy.covered_share(spans) == pytest.approx((1 + 3 + 0.5) / 6)


def test_parts_that_fail_or_run_late_are_left_and_finished_ones_are_skipped(tmp_path, monkeypatch):
    def call(**parts):
        arguments = ["", "--tiny", f"--out={tmp_path}/out.json", "--minutes=0.05"]
        monkeypatch.setattr(sys, "argv", arguments)
        monkeypatch.setattr(accelerator, "TIMED", {k: ("-c", code) for k, code in parts.items()})
        monkeypatch.setattr(accelerator, "PARTS", tuple(parts))
        accelerator.main()
        return json.loads((tmp_path / "out.json").read_text())

    monkeypatch.setattr(accelerator, "describe_device", lambda: {"platform": "cpu"})
    one, two = (f"print('{{\"x\": {number}}}')" for number in (1, 2))
    with pytest.raises(SystemExit, match="Left for another call: broken, late"):
        call(good=one, broken="1 / 0", late="import time; time.sleep(60)")
    results = call(good=two, broken=two, late=two)
    assert [results[name] for name in ("good", "broken", "late")] == [[{"x": n}] for n in (1, 2, 2)]
    monkeypatch.setattr(accelerator, "describe_device", lambda: {"platform": "gpu"})
    with pytest.raises(SystemExit) as refusal:
        call(good=one)
    assert refusal.value.code == 2


def test_a_part_is_timed_only_when_the_others_are_ready_or_have_ended(tmp_path, monkeypatch):
    def part(compiling):
        return (
            "-c",
            "import json, time; from benchmarks.speed.timing import wait_for_turn\n"
            f"time.sleep({compiling}); ready = time.time(); wait_for_turn()\n"
            "start = time.time(); time.sleep(0.1)\n"
            "print(json.dumps({'ready': ready, 'start': start, 'end': time.time()}))",
        )

    monkeypatch.setattr(sys, "argv", ["", "--tiny", f"--out={tmp_path}/out.json"])
    monkeypatch.setattr(accelerator, "describe_device", lambda: {"platform": "cpu"})
    monkeypatch.setattr(accelerator, "TIMED", {"quick": part(0), "slow": part(0.5)})
    monkeypatch.setattr(accelerator, "PARTS", ("quick", "slow"))
    accelerator.main()
    results = json.loads((tmp_path / "out.json").read_text())
    (quick,), (slow,) = results["quick"], results["slow"]
    assert slow["ready"] <= quick["start"] < quick["end"] <= slow["start"]


def test_the_jax_pendulum_is_gymnasiums():
    theirs, ours = gymnasium.make("Pendulum-v1"), jax_pendulum.Pendulum()
    state = ours.reset(jax.random.key(0))
    theirs.reset(seed=0)
    theirs.unwrapped.state = np.array([state.angle, state.obs[2]])
    for action in np.random.default_rng(0).uniform(-2, 2, (20, 1)):
        state = ours.step(state, action)
        observation, reward, *_ = theirs.step(action)
        np.testing.assert_allclose([*state.obs, state.reward], [*observation, reward], atol=1e-4)


def test_a_return_is_reached_by_ten_episodes_and_not_by_a_lucky_one():
    rows = [{"train/return": x} for x in [0] * 9 + [500]]
    assert jax_envs.first_reaching(rows, 475) is None
    rows += [{"train/return": 500, "train/episodes": 9}, {"train/return": 500}]
    assert jax_envs.first_reaching(rows, 475) is rows[-2]
