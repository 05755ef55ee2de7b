"""MemoryPPO and RecurrentPPO with the settings and budgets that RL Baselines3 Zoo 2.9.2 gives the latter.

python benchmarks/zoo.py > runs/reference/zoo.csv
"""

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from recallrl.agents import MemoryPPO
from recallrl.envs import make_env
from recallrl.experiments.baselines.recurrent_ppo import process_sequence_fused

POLICY_KWARGS = {
    "ortho_init": False,
    "activation_fn": nn.ReLU,
    "lstm_hidden_size": 64,
    "net_arch": {"pi": [64], "vf": [64]},
}
SCHEDULES = {"learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1)}
CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20} | SCHEDULES
PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
RUNS = [
    (MemoryPPO, "recallrl/CartPoleNoVelocity-v0", 8, CARTPOLE),
    (RecurrentPPO, "recallrl/CartPoleNoVelocity-v0", 8, CARTPOLE),
    (MemoryPPO, "recallrl/PendulumNoVelocity-v0", 4, PENDULUM),
    (RecurrentPPO, "recallrl/PendulumNoVelocity-v0", 4, PENDULUM),
]


def train_and_evaluate(algorithm, env_id, n_envs, settings, seed):
    """Return the mean and the standard deviation of the return over 200 deterministic episodes."""
    env = VecNormalize(make_env(env_id, n_envs, batched=False), gamma=settings["gamma"])
    model = algorithm("MlpLstmPolicy", env, policy_kwargs=dict(POLICY_KWARGS), seed=seed, **settings)
    if algorithm is RecurrentPPO:
        model.policy._process_sequence = process_sequence_fused
    model.learn(100_000)
    eval_env = make_env(env_id, 20, seed=1000 + 20 * seed, batched=False)
    eval_env = VecNormalize(eval_env, training=False, norm_reward=False)
    eval_env.obs_rms = env.obs_rms
    return evaluate_policy(model, eval_env, 200, warn=False)


torch.set_num_threads(1)
print("algorithm,task,seed,return,return_std")
for run in RUNS:
    for seed in range(5):
        mean, std = train_and_evaluate(*run, seed)
        print(f"{run[0].__name__},{run[1]},{seed},{mean:.1f},{std:.1f}", flush=True)
