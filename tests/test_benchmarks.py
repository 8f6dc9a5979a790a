"""The benchmarks' own arithmetic and bookkeeping. Nothing here is timed."""

import json
import sys
from unittest import mock

import gymnasium
import jax
import numpy as np
import pytest

from benchmarks import accelerator, compiled
from benchmarks.accelerator import Part
from benchmarks.speed import arithmetic, busy, datasets, jax_envs, jax_pendulum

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
LABELS = "dim_labels=b01f_o01i->b01f, custom_call_target="
STRIDED = f"window={{size=4x4 stride=2x2}}, {LABELS}"
DILATED = f"window={{size=3x3 rhs_dilate=2x2}}, {LABELS}"
CONTRACTED = 'backend_config={"lhs_contracting_dimensions":["1"]}'
ARITHMETIC = f"""
ENTRY %main (x: f32[4]) -> f32[4] {{
  %x = bf16[2,8,8,5] parameter(0)
  %w = bf16[7,4,4,5] parameter(1)
  %y = (bf16[2,3,3,7], u8[0]) custom-call(%x, %w), {STRIDED}"__cudnn$convBiasActivationForward"
  %dx = (bf16[2,8,8,5], u8[0]) custom-call(%y, %w), {STRIDED}"__cudnn$convBackwardInput"
  %dw = (bf16[7,4,4,5], u8[0]) custom-call(%x, %y), {STRIDED}"__cudnn$convBackwardFilter"
  %xt = bf16[5,8,8,2] transpose(%x)
  %yt = bf16[7,3,3,2] transpose(%y)
  %missed = (bf16[5,4,4,7], u8[0]) custom-call(%xt, %yt), {DILATED}"__cudnn$convForward"
  %a = f32[6,11] parameter(2)
  %b = f32[11,13] parameter(3)
  %c = f32[6,13] dot(%a, %b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  %d = (f32[6,13], s8[0]) custom-call(%a, %b), custom_call_target="__cublas$gemm", {CONTRACTED}
}}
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


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Runs `accelerator.py` with these parts, each Python code or a `Part`."""
    monkeypatch.setattr(accelerator, "describe_device", lambda: {"platform": "cpu"})

    def call(*names, **parts):
        arguments = ["", *names, "--tiny", f"--out={tmp_path}/out.json", "--minutes=0.05"]
        parts = {k: Part(("-c", x)) if isinstance(x, str) else x for k, x in parts.items()}
        monkeypatch.setattr(sys, "argv", arguments)
        monkeypatch.setattr(accelerator, "PARTS", parts)
        accelerator.main()
        return json.loads((tmp_path / "out.json").read_text())

    return call


def test_parts_that_fail_or_run_late_are_left_and_finished_ones_are_skipped(call, monkeypatch):
    one, two = (f"print('{{\"x\": {number}}}')" for number in (1, 2))
    with pytest.raises(SystemExit, match="Left for another call: broken, late"):
        call(good=one, broken="1 / 0", late="import time; time.sleep(60)")
    results = call(good=two, broken=two, late=two)
    assert [results[name] for name in ("good", "broken", "late")] == [[{"x": n}] for n in (1, 2, 2)]
    monkeypatch.setattr(accelerator, "describe_device", lambda: {"platform": "gpu"})
    with pytest.raises(SystemExit) as refusal:
        call(good=one)
    assert refusal.value.code == 2


def test_the_headline_comes_first_and_no_two_parts_run_together(call):
    assert all(name.startswith("headline") for name in list(accelerator.PARTS)[:2])
    code = (
        "import json, time; start = time.time(); time.sleep(0.1)\n"
        "print(json.dumps({'start': start, 'end': time.time()}))"
    )
    results = call(first=code, second=code)
    assert results["first"][0]["end"] < results["second"][0]["start"]


def test_a_part_gets_its_flags_and_one_that_lacks_its_library_is_skipped(call, monkeypatch, capsys):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    shows = "-c", "import os; print(os.environ['XLA_FLAGS'])"
    results = call(
        "graphs",
        graphs_a=Part(shows, variables={"XLA_FLAGS": "--other"}),
        graphs_b=Part(shows, modules=["no_such_module"]),
        unasked=Part(shows),
    )
    assert results.keys() == {"machine", "graphs_a"} and results["graphs_a"] == "--mine --other"
    assert "graphs_b is skipped: it needs no_such_module" in capsys.readouterr().out


def test_the_arithmetic_of_each_kind_of_convolution_and_product():
    counts = compiled.count_arithmetic(mock.Mock(as_text=lambda: ARITHMETIC), needed=1000)
    layer = 2 * (2 * 3 * 3 * 7) * (4 * 4 * 5)
    assert counts["convolution_flops"] == 3 * layer + 2 * (5 * 4 * 4 * 7) * (3 * 3 * 2)
    assert counts["product_flops"] == 2 * (2 * 6 * 11 * 13)
    assert [counts[f"{kind}_convolutions"] for kind in arithmetic.KINDS] == [1, 1, 1, 1]


def test_a_model_needs_no_arithmetic_on_zeros_or_for_results_that_it_drops():
    def model(x, kernel, matrix):
        _ = matrix @ matrix
        grown = jax.lax.conv_transpose(x, kernel, (2, 2), "VALID")
        return grown, jax.lax.scan(lambda y, _: (y @ matrix, None), matrix, length=10)[0]

    program = jax.make_jaxpr(model)(np.ones((2, 3, 3, 7)), np.ones((5, 5, 7, 4)), np.ones((6, 6)))
    assert arithmetic.needed(program.jaxpr) == 2 * (2 * 3 * 3 * 7) * (5 * 5 * 4) + 10 * 2 * 6**3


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


@pytest.mark.parametrize("kind", datasets.WRITERS)
def test_each_made_up_dataset_is_read_whole(kind, tmp_path):
    if kind == "minari":
        pytest.importorskip("minari")
    datasets.write(kind, tmp_path, 2000)
    datasets.read_raw(tmp_path)
    # Without next observations, each episode's last step has no outcome.
    assert datasets.read(kind, tmp_path).sizes == (1998 if kind == "baselines" else 2000, 0)


def test_the_tests_that_a_gpu_runs_exist():
    assert all((accelerator.ROOT / x.partition("::")[0]).exists() for x in accelerator.TESTS)
