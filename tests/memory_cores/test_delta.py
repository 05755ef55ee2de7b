import torch

from recallrl.memory_cores import make_core
from recallrl.memory_cores.delta import MAX_HORIZONS
from recallrl.memory_cores.ops.delta import run_delta_rule


def test_a_key_returns_the_value_last_stored_under_it():
    basis = torch.linalg.qr(torch.randn(8, 8)).Q
    key_indices, query_indices = [0, 1, 2, 1, 3], [0, 0, 1, 1, 2]
    values, ones = torch.randn(5, 1, 1, 8), torch.ones(5, 1, 1)
    queries, keys = basis[query_indices].view(5, 1, 1, 8), basis[key_indices].view(5, 1, 1, 8)
    reads, _ = run_delta_rule(queries, keys, values, ones, ones, torch.zeros(1, 1, 8, 8), None)
    torch.testing.assert_close(reads, values[[0, 0, 1, 3, 2]])


def test_gates_match_hand_computed_values():
    one, half = torch.ones(2, 1, 1, 1), torch.full((2, 1, 1), 0.5)
    values = torch.tensor([4.0, 3.0]).view(2, 1, 1, 1)
    reads, _ = run_delta_rule(one, one, values, half, half, torch.zeros(1, 1, 1, 1), None)
    assert reads.flatten().tolist() == [2, 1 + (3 - 1) / 2]


def test_memory_decays_with_a_saturated_gate():
    core = make_core("delta", 6, 16, horizon=1)
    with torch.no_grad():
        core.decay_gate.bias.fill_(100)
        core.write_gate.bias.fill_(-100)
        memory, last_key = core.initial_state(1)
        _, (memory, _) = core(torch.randn(MAX_HORIZONS, 1, 6), (memory + 1, last_key))
    torch.testing.assert_close(memory, torch.full_like(memory, torch.e**-1), rtol=0.01, atol=0)
