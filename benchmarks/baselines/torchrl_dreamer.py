"""Makes updates with TorchRL's DreamerV3 at size 1M, as many as each line of its input asks for.

`benchmarks/peers.py dreamer` runs it in an interpreter that has torchrl 0.15, hydra-core and
dm_control. It uses the example that TorchRL installs, on the path that this picks for the device.
"""

import importlib
import json
import sys
from pathlib import Path

import torch
import torchrl
from omegaconf import OmegaConf
from tensordict import TensorDict

BATCH = 16, 64
STATE_SIZE, ACTIONS = 24, 6
BELIEF, VARIABLES, CLASSES = 512, 32, 4

# The paper's values, under the example's names. Its own file of them is not installed.
NETWORKS = {
    "rnn_hidden_dim": BELIEF,
    "num_categoricals": VARIABLES,
    "num_classes": CLASSES,
    "hidden_dim": 64,
    "recurrent_model": "block_gru",
    "num_blocks": 8,
    "prior_layers": 2,
    **{f"{name}_layers": 1 for name in ("dynamics", "posterior", "reward")},
    **{f"{name}_layers": 3 for name in ("encoder", "decoder", "actor", "value")},
    **{f"num_{name}_bins": 255 for name in ("reward", "value")},
    "decoder_event_dims": None,
    "norm_eps": 1e-4,
    "unimix": 0.01,
    "policy_min_std": 0.1,
    "policy_max_std": 1.0,
}
LEARNING = {
    "lr": 4e-5,
    "adaptive_grad_clip": 0.3,
    "optimizer_eps": 1e-20,
    "warmup_steps": 1000,
    "free_bits": 1.0,
    "dynamic_loss_weight": 1.0,
    "representation_loss_weight": 0.1,
    "replay_value_loss_weight": 0.3,
    "continuation_horizon": 333,
    "imagination_horizon": 15,
    "gamma": 1.0,
    "lmbda": 0.95,
    "use_reinforce": True,
    "return_normalization_rate": 0.01,
    "return_normalization_min_scale": 1.0,
    "slow_critic_regularization": 1.0,
    "slow_critic_tau": 0.02,
    "mixed_precision": False,
    **dict.fromkeys(("compile_train_step", "compile_rssm", "cudagraph_train_step")),
    "compile_train_step_mode": "default",
    "rssm_scan_unroll": 8,
}
WALKER = {
    "backend": "dm_control",
    "name": "walker",
    "task": "walk",
    "seed": 0,
    "use_seed": True,
    "max_episode_steps": 1000,
    "vector_key": "observation",
    "pixels_key": None,
}


def noise() -> TensorDict:
    """A batch of sequences in which no episode ends."""
    never = torch.zeros(*BATCH, 1, dtype=torch.bool)
    after = {"observation": torch.randn(*BATCH, STATE_SIZE), "reward": torch.rand(*BATCH, 1)}
    rows = {
        "state": torch.zeros(*BATCH, VARIABLES * CLASSES),
        "belief": torch.zeros(*BATCH, BELIEF),
        "action": 2 * torch.rand(*BATCH, ACTIONS) - 1,
        "is_init": never,
        "next": after | dict.fromkeys(("done", "terminated", "truncated"), never),
    }
    return TensorDict(rows, BATCH)


def main() -> None:
    """Prints what it has built, and then a line whenever its updates are done."""
    sys.path.insert(0, str(Path(torchrl.__file__).parents[1] / "sota-implementations/dreamer_v3"))
    example = importlib.import_module("train")
    config = OmegaConf.create({"env": WALKER, "networks": NETWORKS, "optimization": LEARNING})
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    learner = example._build_learner(config, device, STATE_SIZE, ACTIONS)
    stepper = example._make_learner_update(config, device, learner)
    batch = noise().to(device)
    if device.type == "cuda":
        stepper.warmup(batch)
    trained = {x for group in learner.optimizer.param_groups for x in group["params"]}
    built = {
        "torchrl": torchrl.__version__,
        "torch": str(torch.__version__),
        "torch_device": device.type,
        "parameters_torchrl": sum(x.numel() for x in trained if x.requires_grad),
    }
    print(json.dumps(built), flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            losses = stepper.step(None, batch)
        print(json.dumps({"loss": losses["loss_value"].item()}), flush=True)


if __name__ == "__main__":
    main()
