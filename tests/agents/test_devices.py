"""The GPU code paths without a GPU. Meta tensors have no data, so they expose every transfer and synchronisation."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from recallrl.agents import MemoryPPO, base
from recallrl.agents.checkpoint import loading
from recallrl.agents.networks.state import flatten_state
from recallrl.agents.ppo import iteration
from recallrl.agents.ppo.minibatches import MinibatchSampler
from recallrl.envs import make_env
from recallrl.envs.adapters.vec_env import VecEnvAdapter
from recallrl.memory_cores import CORES
from recallrl.memory_cores.ops import dispatch
from support.selection import make_case
from support.toys import Sampled, collect_one_rollout, make_small_ppo, sample_minibatch

pytestmark = pytest.mark.usefixtures("defer_capture")

aten = torch.ops.aten
SPACE = spaces.Dict(code=spaces.Discrete(4), vector=spaces.Box(-1, 1, (2,)))
FEEDBACK = {"previous_action": True, "previous_reward": True}
ALL_TERMS = {"novelty_bonus": 0.1, "reset_penalty": 0.1, "consistency_penalty": 0.1, "sequence_length": 8}
MAX_LAUNCHES = 18_000
parametrize_actions = pytest.mark.parametrize(
    "actions", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))], ids=["discrete", "box"]
)


@pytest.fixture
def swap_parameters_on_conversion():
    """As for a GPU. Otherwise the optimiser would keep the CPU's parameters, and no backward pass would run."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


class SimulatedDevice(TorchDispatchMode):
    """Counts the uploads, host reads and kernel launches of the meta device, and fails on other mixing of devices.

    A read returns zeros, or true. An operation whose output shape depends on values is a read too.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "generator"}  # meta has none
        if (result := simulate_read(function, args, kwargs)) is not None:
            self.counts["reads"] += 1
            return result
        if function is aten.randn.generator or function is aten.randperm.generator:
            function = function.overloadpacket.default
        result = function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        if len({tensor.device.type for tensor in tensors if tensor.dim()}) > 1:
            assert function in (aten.copy_.default, aten._to_copy.default) and result.is_meta, function
            self.counts["uploads"] += 1
        is_free = function.is_view or "empty" in function.__name__ or "_unsafe_view" in function.__name__
        self.counts["launches"] += not is_free and any(tensor.is_meta for tensor in tensors)
        return result

    def count(self, function, *arguments):
        self.counts = Counter()
        with self:
            function(*arguments)
        return self.counts

    def track_calls(self, monkeypatch, owner, name):
        """Return a list that receives the counts of each call to the function `name` of `owner`."""
        function, calls = getattr(owner, name), []

        def call_and_count(*arguments):
            before = self.counts.copy()
            result = function(*arguments)
            calls.append(self.counts - before)
            return result

        monkeypatch.setattr(owner, name, call_and_count)
        return calls


def simulate_read(function, args, kwargs):
    """Return a result for an operation that needs the values of a meta tensor, or None for any other operation."""
    if not (args and torch.is_tensor(args[0]) and args[0].is_meta):
        return None
    tensor, value = args[0], args[0].dtype == torch.bool
    if function is aten._local_scalar_dense.default:
        return torch.tensor(value, dtype=tensor.dtype).item()
    if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
        return torch.full(tensor.shape, value, dtype=kwargs.get("dtype", tensor.dtype))
    if function is aten.nonzero.default:
        return tensor.new_zeros(tensor.numel(), tensor.dim(), dtype=torch.long)  # as if all were true
    return None


def make_meta_model(core, actions, **settings):
    options = {"core": core, "optimizer": "adam", "optimizer_kwargs": {"foreach": False}, **FEEDBACK}
    env = make_vec_env(lambda: Sampled(SPACE, actions), 2)
    return make_small_ppo(env, policy_kwargs=options, device="meta", **ALL_TERMS | settings)


@pytest.mark.parametrize("core", list(map(make_case, CORES)))
@parametrize_actions
def test_a_step_reads_only_its_actions_and_the_epochs_read_nothing(
    core, actions, monkeypatch, swap_parameters_on_conversion
):
    model, device = make_meta_model(core, actions), SimulatedDevice()
    env_steps = device.track_calls(monkeypatch, VecEnvAdapter, "step")
    loops, epochs = (device.track_calls(monkeypatch, iteration, name) for name in ("collect", "run_epochs"))
    final_values = device.track_calls(monkeypatch, iteration, "estimate_final_values")
    device.count(model.learn, 32)

    assert [step["reads"] for step in env_steps] == [1] * 16 and loops[0]["reads"] == 16 and final_values
    # Two observations, two rewards and `dones`. A truncation adds a flag and two observations.
    uploads = [step["uploads"] for step in env_steps]
    assert set(uploads) <= {5, 8} and uploads.count(8) == len(final_values)
    assert loops[0]["uploads"] == sum(uploads)
    assert epochs[0]["launches"] and (epochs[0]["reads"], epochs[0]["uploads"]) == (0, 0)
    assert model.runtime.gradient_step.gradient.is_meta


@parametrize_actions
def test_an_iterations_reads_do_not_depend_on_n_steps_or_the_minibatch_count(actions, swap_parameters_on_conversion):
    def count_reads(n_steps, batch_size, n_epochs):
        model = make_meta_model("none", actions, n_steps=n_steps, batch_size=batch_size, n_epochs=n_epochs)
        return SimulatedDevice().count(model.learn, 1)["reads"] - n_steps  # each step reads its actions

    assert 0 < count_reads(8, 16, 1) == count_reads(24, 48, 1) == count_reads(8, 8, 2) <= 10


@pytest.mark.parametrize("core", list(map(make_case, CORES)))
def test_acting_and_the_loss_trace_as_whole_graphs_and_run_on_fake_tensors(core):
    model = collect_one_rollout(make_small_ppo(Sampled(SPACE), policy_kwargs={"core": core, **FEEDBACK}, **ALL_TERMS))
    network = model.policy.network
    transition = tree_map_only(torch.Tensor, lambda rows: rows[3], model.rollout_buffer.transitions)
    term_weights = iteration.evaluate_schedules(model.targets, model.train_state, model.settings)[2]
    settings = iteration.LossSettings(
        torch.tensor([0.2, 1, 0.1, 0.5, 0.3]), dict.fromkeys(term_weights, torch.tensor(0.5)), True
    )
    acting_inputs = transition, network.initial_state(1), torch.tensor([False]), network.head.sample_noise((1,))
    for function, inputs in [
        (iteration.choose_actions, acting_inputs),
        (iteration.compute_loss, (sample_minibatch(model, 8), settings)),
    ]:
        torch.compiler.reset()
        traced = torch.compile(function, fullgraph=True, backend="eager")(network, *inputs)
        torch.testing.assert_close(traced, function(network, *inputs), rtol=1e-3, atol=1e-4)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            faked = function(network, *tree_map_only(torch.Tensor, mode.from_tensor, inputs))
        assert faked[0].shape == traced[0].shape


@pytest.mark.parametrize("core", CORES)
def test_bf16_rounds_the_matmuls_of_updates_but_keeps_the_state_in_float32(core):
    def compute_values(bf16):
        model = make_small_ppo(Sampled(SPACE), policy_kwargs={"core": core, **FEEDBACK}, bf16=bf16).learn(16)
        batch = sample_minibatch(model, 16)
        output = model.policy.train().network(batch.inputs, batch.state, batch.actions)
        assert {part.dtype for part in flatten_state(output.state)} == {torch.float32}
        return output.values

    rounded, exact = compute_values(True), compute_values(False)
    assert torch.equal(rounded, rounded.bfloat16().float()) and not torch.equal(exact, exact.bfloat16().float())
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0.15)


def test_the_resolved_device_is_used(monkeypatch):
    monkeypatch.setattr(base, "resolve_device", lambda _: torch.device("cuda"))
    assert make_small_ppo(Sampled(), device="cuda", _init_setup_model=False).device.type == "cuda"


@pytest.mark.parametrize(
    ("policy", "space", "arguments", "expects_gpu"),
    [
        ("MemoryPolicy", SPACE, {}, False),
        ("MlpLstmPolicy", SPACE, {}, False),
        ("MemoryPolicy", SPACE, {"triton": True}, True),
        ("MemoryPolicy", SPACE, {"policy_kwargs": {"core": "gated-anchor", "hidden_size": 768}}, True),
        ("CnnLstmPolicy", spaces.Box(0, 255, (84, 84, 3), np.uint8), {}, True),
    ],
)
def test_auto_selects_a_gpu_only_for_a_large_workload(policy, space, arguments, expects_gpu, monkeypatch):
    requested, file = [], io.BytesIO()
    for module in (base, loading):
        monkeypatch.setattr(module, "resolve_device", lambda name: requested.append(name) or torch.device("cpu"))
    MemoryPPO(policy, Sampled(space), n_steps=512, batch_size=512, **arguments).save(file)
    MemoryPPO.load(file)
    assert requested.count("auto") == 2 * expects_gpu


@pytest.mark.parametrize("core", CORES)
def test_an_iteration_of_plain_ppo_under_triton_stays_within_the_launch_limit(
    core, monkeypatch, swap_parameters_on_conversion
):
    """128 acting steps and 32 minibatches. One of each is counted, since a whole iteration takes seconds here."""
    pytest.importorskip("triton")
    from recallrl.memory_cores.kernels.gpu import common

    device = SimulatedDevice()
    monkeypatch.setattr(dispatch, "TRITON_DEVICE_TYPE", "meta")
    monkeypatch.setattr(dispatch.Operation, "verify_kernel", lambda *_: None)
    monkeypatch.setattr(common, "launch", lambda *_, **__: device.counts.update(["launches"]))
    options = {"core": core, "hidden_size": 64, "critic_memory": "shared", "net_arch": None, "activation_fn": None}
    options["optimizer_kwargs"] = {"foreach": True}
    env = make_env("MiniGrid-MemoryS7-v0", 2)
    model = MemoryPPO("MlpLstmPolicy", env, n_steps=3, batch_size=4, policy_kwargs=options, device="meta", triton=True)
    three_steps = device.count(collect_one_rollout, model)["launches"]
    model.n_steps = 4
    step = device.count(collect_one_rollout, model)["launches"] - three_steps

    batches = MinibatchSampler(model.rollout_buffer, model.targets, False, False).sample_epoch(4, None)
    batch = next(batches)
    # A chunk of 128 steps, so that a loop over time would be detected.
    longer = tree_map_only(torch.Tensor, lambda tensor: torch.cat([tensor] * 32), batch._replace(state=()))
    batch = longer._replace(state=batch.state, inputs=longer.inputs._replace(shape=(128, 1)))
    settings = iteration.LossSettings(torch.ones(5, device="meta"), {}, normalize_advantage=True)
    gradient_step = model.runtime.prepare_gradient_step(model.policy.optimizer, 1e-3, use_cuda_graphs=False)

    def update_policy():
        gradient = iteration.compute_shard_gradient(
            model.policy.network, gradient_step.parameters, None, batch, settings, 0, 1
        )
        gradient_step.apply_gradients([gradient.vector], model.max_grad_norm)

    update_policy()  # the optimiser's first step creates its state
    minibatch = device.count(next, batches)["launches"] + device.count(update_policy)["launches"]
    assert batch.inputs.starts is not None and three_steps + 125 * step + 32 * minibatch <= MAX_LAUNCHES
