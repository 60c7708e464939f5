from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import sparse

import dynpg_torch as dp

# The forest, in pymdptoolbox's layout: wait or cut.
P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
R = np.array([[0, 0], [0, 1], [4, 2]])
FOREST = [26.244, 29.484, 33.484]
# Puterman's two states, in QuantEcon's two forms.
PRODUCT = {"R": [[5, 10], [-1, -np.inf]], "Q": [[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]]}
PAIRS = {
    "R": [-1, 10, 5],
    "Q": [[0, 1], [0, 1], [0.5, 0.5]],
    "s_indices": [1, 0, 0],
    "a_indices": [0, 1, 0],
}
PUTERMAN = [-60 / 7, -20]


def read(arrays, **options):
    np.savez("m.npz", **arrays)
    return dp.TabularMDP.from_npz("m.npz", **options)


@pytest.mark.parametrize(
    ("arrays", "options", "values"),
    [
        ({"transitions": P, "rewards": R, "V": FOREST}, {"discount": 0.9}, FOREST),
        ({"P": P.swapaxes(0, 1), "R": R, "gamma": 0.9}, {}, FOREST),
        ({"P": P, "R": R, "discount": 0.9}, {"horizon": 3}, [2.6973, 5.9373, 9.9373]),
        ({**PRODUCT, "beta": 0.95}, {}, PUTERMAN),
        ({**PAIRS, "beta": 0.5}, {"discount": 0.95}, PUTERMAN),
    ],
)
def test_files_from_savez_give_known_values(arrays, options, values):
    assert dp.solve(read(arrays, **options)).values == pytest.approx(values)


def test_scipys_sparse_file_gives_the_transitions():
    sparse.save_npz("m.npz", sparse.coo_array(P.swapaxes(0, 1).reshape(6, 3)))
    mdp = dp.TabularMDP.from_npz("m.npz", discount=0.9, rewards=R)
    assert dp.solve(mdp).values == pytest.approx(FOREST)


@pytest.mark.parametrize("form", [PRODUCT, PAIRS, PAIRS | {"Q": sparse.lil_array(PAIRS["Q"])}])
def test_quantecons_forms(form):
    ddp = SimpleNamespace(**{"s_indices": None, "a_indices": None, **form}, beta=0.95)
    for mdp in (dp.TabularMDP.from_quantecon(**form, beta=0.95), dp.TabularMDP.from_quantecon(ddp)):
        assert dp.solve(mdp).values == pytest.approx(PUTERMAN)
        assert mdp.legal.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_indices": [0, 1, 1]}, "State 0, action 1 is listed twice"),
        ({"a_indices": None}, "needs both"),
        ({"a_indices": [0, 10**12, 0]}, "GB of memory"),
        ({"s_indices": [2, 0, 0]}, "from 0 to 1"),
        ({"s_indices": [0, 0, 0], "a_indices": [0, 1, 2]}, "illegal in state 1"),
        ({"R": [1, 2]}, r"Q must be \(L, S\)"),
    ],
)
def test_faulty_pairs_get_their_cause(change, message):
    with pytest.raises(ValueError, match=message):
        dp.TabularMDP.from_quantecon(**PAIRS | change, beta=0.9)


def models():
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.ones(3), (3, 3, 3))
    mask = np.array([[1, 0, 1], [1, 1, 1], [0, 1, 0]], bool)
    square = {"horizon": 3, "layout": "SAS"}
    return {
        "dense": dp.TabularMDP(
            P, R, 4, 0.9, "old", terminal_rewards=[1, 2, 3], reward_noise=0.5,
            state_names=[(0, "a"), 1, "old"], action_names=range(2, 4),
        ),
        "sparse": dp.TabularMDP(list(map(sparse.csr_array, P)), R, 5, terminated=[0, 0, 1]),
        "repeated successors": dp.TabularMDP.from_gymnasium("FrozenLake-v1", discount=0.9),
        "timed rewards": dp.TabularMDP(moves[0], lambda t: moves[1, t], action_mask=mask, **square),
        "timed moves": dp.TabularMDP(moves, moves[0, 0], action_mask=mask, **square),
    }  # fmt: skip


@pytest.mark.parametrize(("name", "mdp"), models().items())
def test_a_written_model_comes_back(name, mdp):
    mdp.to_npz("m.npz")
    back = dp.TabularMDP.from_npz("m.npz")
    for field in ("horizon", "discount", "state_names", "action_names", "action_space"):
        assert getattr(back, field) == getattr(mdp, field)
    solution = dp.solve(mdp)
    np.testing.assert_allclose(dp.solve(back).q_values, solution.q_values, atol=1e-7)

    def sample(problem):
        generator = torch.Generator().manual_seed(0)
        states = problem.reset(200, generator)
        return problem.step(states, solution.policy.act(states, 1), 1, generator)

    torch.testing.assert_close(sample(back), sample(mdp))


def test_a_sparse_model_stays_sparse():
    dp.TabularMDP(sparse.eye_array(100_000), 1.0, discount=0.5).to_npz("m.npz")
    assert Path("m.npz").stat().st_size < 4e6
    assert dp.TabularMDP.from_npz("m.npz").at(0).transitions.size == 100_000


CSR = {"format": "csr", "shape": (2, 2), "data": [1, 1], "indptr": [0, 1, 2]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": P}, "no transitions or rewards; it holds .'arr_0'"),
        ({"P": PRODUCT["Q"], "R": PRODUCT["R"]}, "layout"),
        ({"P": P, "Q": R, "R": R}, "both 'p' and 'q'"),
        ({"P": P, "R": R, "action_masks": R}, "Rename it to 'action_mask'"),
        ({"P": sparse.eye_array(3), "R": R}, "Python objects"),
        ({"P": P, "R": R, "dynpg_version": 2}, "newer format"),
        ({**CSR, "indices": [0, 9], "R": [1, 1]}, "damaged sparse matrix"),
        ({"next_state": [0]}, "no array 'state'"),
    ],
)
def test_a_faulty_archive_gets_its_cause(arrays, message):
    with pytest.raises(ValueError, match=message):
        read(arrays, discount=0.9)


def test_cut_foreign_and_oversized_files_get_their_cause(monkeypatch):
    np.savez_compressed("m.npz", P=np.zeros(10**6), R=R)
    Path("cut.npz").write_bytes(Path("m.npz").read_bytes()[:-30])
    Path("text.npz").write_text("state,action")
    monkeypatch.setenv("DYNPG_MAX_GB", "0.001")
    for name, message in {"cut": "truncated", "text": "not an .npz", "m": "Unpacking"}.items():
        with pytest.raises(ValueError, match=message):
            dp.TabularMDP.from_npz(f"{name}.npz", discount=0.9)
