import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from recallrl.agents import MemoryPPO
from recallrl.agents.export import export
from recallrl.memory_cores import CORES
from support.selection import make_case
from support.toys import Leaky, Masked, Sampled, make_small_ppo

pytestmark = pytest.mark.usefixtures("defer_capture")

SPACE = spaces.Dict(code=spaces.Discrete(4, start=1), vector=spaces.Box(-3, 9, (2,)))
CASES = [*[make_case(core, {}) for core in [*CORES, Leaky]], make_case("anchor", {"read": "key-value", "window": 3})]


def to_arrays(tensors):
    return [tensor.numpy() for tensor in tensors]


@pytest.mark.parametrize(("core", "core_kwargs"), CASES, ids=str)
def test_exports_match_predict_over_1000_steps_with_resets(core, core_kwargs, tmp_path):
    env = VecNormalize(make_vec_env(lambda: Sampled(SPACE, spaces.Box(-1, 3, (2,)))), norm_obs_keys=["vector"])
    options = {
        "core": core,
        "core_kwargs": core_kwargs,
        "ortho_init": False,
        "previous_action": True,
        "previous_reward": True,
    }
    make_small_ppo(env, policy_kwargs=options).learn(32).save(tmp_path / "model")
    model, rng, rows = MemoryPPO.load(tmp_path / "model", device="cpu", classes=[Leaky]), np.random.default_rng(0), 3
    session = onnxruntime.InferenceSession(export(model, tmp_path / "step.onnx"))
    # The ONNX file is converted from the same program, so one core suffices for .pt2.
    program = torch.export.load(export(model, tmp_path / "step.pt2")).module() if core == "hybrid" else None
    names = [node.name for node in session.get_inputs()]
    assert names[:4] == ["observation.code", "observation.vector", "start", "reward"]
    state = None
    onnx_state = torch_state = [np.zeros((rows, *node.shape[1:]), np.float32) for node in session.get_inputs()[4:]]
    for step in range(1000):
        code, vector = rng.integers(1, 5, rows), rng.uniform(-3, 9, (rows, 2)).astype(np.float32)
        starts, rewards = (rng.random(rows) < [0, 0.01, 0.2]) | (step == 0), rng.random(rows, dtype=np.float32)
        expected, state = model.predict(
            model.normalize({"code": code, "vector": vector}), state, starts, True, reward=rewards
        )
        action, _, *onnx_state = session.run(
            None, dict(zip(names, [code, vector, starts, rewards, *onnx_state], strict=True))
        )
        np.testing.assert_allclose(action, expected, atol=1e-4)
        if program is not None and step < 100:
            action, _, *torch_state = to_arrays(
                program(*map(torch.tensor, [code, vector, starts, rewards, *torch_state]))
            )
            np.testing.assert_allclose(action, expected, atol=1e-4)


def test_export_accepts_action_masks_and_batch_size_one(tmp_path):
    model = make_small_ppo(Masked(), policy_kwargs={"core": "none"})
    session = onnxruntime.InferenceSession(export(model, tmp_path / "step.onnx"))
    for allowed in range(5):
        inputs = {
            "observation": np.zeros(1, int),
            "start": np.zeros(1, bool),
            "action_masks": np.eye(5, dtype=bool)[[allowed]],
        }
        assert session.run(["action"], inputs)[0] == [allowed]


@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float32), (1.7e9, np.float64)])
def test_export_uses_float64_only_if_float32_loses_precision(offset, dtype, tmp_path):
    env = Sampled(spaces.Box(offset, offset + 1, (1,), np.float64), spaces.Box(0, 100, (1,)))
    model = make_small_ppo(env, policy_kwargs={"core": "none", "ortho_init": False}).learn(16)
    session = onnxruntime.InferenceSession(export(model, tmp_path / "step.onnx"))
    observations = offset + np.array([[0.25], [0.75]])
    action, distribution = session.run(None, {"observation": observations.astype(dtype), "start": np.ones(2, bool)})
    np.testing.assert_allclose(action, model.predict(observations, deterministic=True)[0], atol=1e-3)
    np.testing.assert_allclose(distribution[:, 0], action, atol=1e-3)
    assert abs(action[0] - action[1]) > 0.1 and np.exp(distribution[:, 1]) == pytest.approx(50 * np.exp(-0.5), rel=0.05)
