import csv
import io
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp

HEADER = ["idstatefrom", "idaction", "idstateto", "probability", "reward"]
MACHINE = """state,action,next_state,probability,reward
new,run,new,0.75,1250.5
new,run,worn,0.25,1250.5
worn,run,worn,1,-150.25
worn,repair,new,1,-2400
"""
# Repair is best: v(new) = 1250.5 + 0.9 (0.75 v(new) + 0.25 v(worn)), v(worn) = -2400 + 0.9 v(new).
MACHINE_VALUES = np.linalg.solve([[0.325, -0.225], [-0.9, 1]], [1250.5, -2400])


def riverswim():
    """Six states; the current carries a swimmer left, and the far bank pays 10,000."""
    rows = [[s, 0, max(s - 1, 0), 1, 5 * (s == 0)] for s in range(6)]
    rows += [[0, 1, 0, 0.7, 0], [0, 1, 1, 0.3, 0], [5, 1, 4, 0.7, 0], [5, 1, 5, 0.3, 10000]]
    moves = ((-1, 0.1), (0, 0.6), (1, 0.3))
    return rows + [[s, 1, s + step, p, 0] for s in range(1, 5) for step, p in moves]


def text(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def read(content, **options):
    Path("m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return dp.TabularMDP.from_csv("m.csv", **{"discount": 0.9, **options})


def values(content, **options):
    return dp.solve(read(content, **options)).values


def changed(change, header=HEADER, **dialect):
    return text([header, *(change(*row) for row in riverswim())], **dialect)


RIVER = text([HEADER, *riverswim()])
SAVED = {
    "clean": RIVER,
    "byte-order mark": "\ufeff" + RIVER,
    "windows": RIVER.replace("\n", "\r\n"),
    "old mac": RIVER.replace("\n", "\r"),
    "tabs": RIVER.replace(",", "\t"),
    "spaces": RIVER.replace(",", "  "),
    "decimal comma": RIVER.replace(",", ";").replace(".", ",").replace("10000", "10.000"),
    "quoted decimal comma": changed(lambda *row: [str(x).replace(".", ",") for x in row]),
    "sep line": "sep=;\n" + RIVER.replace(",", ";"),
    "title": '"River, state\nof the art",,,,\n,,,,\n' + RIVER,
    "empty rows": RIVER.replace("\n", "\n\n,,,,\n  \n"),
    "padding": RIVER.replace(",", " , "),
    "trailing separator": RIVER.replace("0\n", "0,\n"),
    "all quoted": text([HEADER, *riverswim()], quoting=csv.QUOTE_ALL),
    "words": text([["From State", "ACTION", "To state", "Prob.", "Reward (€)"], *riverswim()]),
    "mdpsolver": text([["stateFrom", "action", "stateTo", "probability", "reward"], *riverswim()]),
    "letters": text([["s", "a", "s'", "p", "r"], *riverswim()]),
    "reversed columns": changed(lambda *row: row[::-1], HEADER[::-1]),
    "extra columns": changed(lambda *r: [7, *r, "a, b", 1], ["", *HEADER, "source", "time"]),
    "from one": changed(lambda s, a, n, p, r: [s + 1, a + 1, n + 1, p, r]),
    "floats": changed(lambda *row: [f"{x:.18e}" for x in row]),
    "names": changed(lambda s, a, n, p, r: [f"s{3 * s}", "LR"[a], f"s{3 * n}", p, r]),
    "ids": changed(lambda s, a, n, p, r: [s * 10**12, a, n * 10**12, p, r]),
    "percent": changed(lambda s, a, n, p, r: [s, a, n, f"{p:.0%}", f"${r:,.2f}"]),
    "bare percent": changed(lambda s, a, n, p, r: [s, a, n, round(100 * p), r]),
    "fractions": changed(lambda s, a, n, p, r: [s, a, n, f"{round(10 * p)}/10", r]),
    "costs": changed(lambda *row: [*row[:4], f"({row[4]})"], [*HEADER[:4], "cost"]),
}


@pytest.mark.parametrize("form", SAVED)
def test_riverswim_has_its_value_however_it_is_saved(form):
    found = values(SAVED[form])
    assert found.shape == (6,)
    assert found[0] == pytest.approx(1530.9640, abs=1e-4)


@given(st.integers(0, 2**32), st.sampled_from(",;\t"), st.integers(2, 12))
def test_rows_in_any_order_give_the_arrays_model(random_mdp, seed, separator, states):
    mdp = random_mdp(seed, states, masked=True, discount=0.9)
    model = mdp.at(0)
    chances = model.transitions.listed.matrix.toarray().reshape(states, 3, states)
    rows = [
        [f"s{s}", a, f"s{n}", chances[s, a, n], model.rewards[s, a]]
        for s, a, n in np.ndindex(chances.shape)
        if model.rewards[s, a] > -np.inf
    ]
    random.Random(seed).shuffle(rows)
    found = read(text([HEADER, *rows], delimiter=separator), action_names=range(3))
    assert found.state_names == [f"s{s}" for s in range(states)]
    np.testing.assert_allclose(dp.solve(found).q_values, dp.solve(mdp).q_values, atol=1e-7)


def test_a_missing_row_is_an_illegal_action():
    mdp = read(MACHINE)
    solution = dp.solve(mdp)
    assert (mdp.state_names, mdp.action_names) == (["new", "worn"], ["repair", "run"])
    assert solution.policy(0).probs.tolist() == [0, 1]
    np.testing.assert_allclose(solution.values, MACHINE_VALUES)


def test_numbers_stay_the_users_own():
    assert dp.solve(read(SAVED["from one"])).policy.act(np.arange(1, 7)).tolist() == [2] * 6
    # State 3 is a wall that no row mentions.
    walled = read(changed(lambda s, a, n, p, r: [s + (s > 2), 2 * a, n + (n > 2), p, r]))
    assert dp.solve(walled).values[[0, 1, 2, 4, 5, 6]] == pytest.approx(values(RIVER))
    assert dp.solve(walled).policy.act(6) == 2
    assert walled.initial[3] == 0


def test_names_that_look_special_are_names():
    for name in ("NA", "None", "007", "Zoë"):
        mdp = read(MACHINE.replace("worn,run", f"{name}\u00a0,run").replace("worn", name))
        assert set(mdp.state_names) == {"new", name}
    assert read(MACHINE.replace("new", "Aa").replace("worn", "AA")).states == 2
    accents = MACHINE.replace("worn,run", "use\u0301,run").replace("worn", "usé")
    np.testing.assert_allclose(values(accents), MACHINE_VALUES)


def test_the_user_can_set_the_order_and_the_start():
    mdp = read(MACHINE, state_names=["worn", "new"], initial="new")
    np.testing.assert_allclose(dp.solve(mdp).values, MACHINE_VALUES[::-1])
    assert mdp.initial.tolist() == [0, 1]


def test_rewards_can_come_from_a_second_file():
    moves = "\n".join(line.rpartition(",")[0] for line in MACHINE.splitlines())
    paid = "state;action;reward\nworn;repair;-2400\nnew;run;1250,5\nworn;run;-150,25\n"
    Path("r.csv").write_text(paid)
    np.testing.assert_allclose(values(moves, rewards="r.csv"), MACHINE_VALUES)
    Path("r.csv").write_text(paid.replace("new;run;1250,5\n", ""))
    with pytest.raises(ValueError, match="no row for state 'new', action 'run'"):
        read(moves, rewards="r.csv")
    Path("r.csv").write_text(paid + "new;run;3\n")
    with pytest.raises(ValueError, match="row 5.*repeats"):
        read(moves, rewards="r.csv")


def test_episodes_end_by_a_flag_or_in_a_terminal_state():
    flagged = "state,action,next_state,probability,reward,done\na,go,a,.5,1,\na,go,z,.5,1,TRUE\n"
    assert dp.solve(read(flagged)).value == pytest.approx(1 / (1 - 0.45))
    plain = flagged.replace("TRUE", "")
    assert dp.solve(read(plain, terminal_states=["z"])).value == pytest.approx(1 / (1 - 0.45))
    with pytest.raises(ValueError, match="row 3.*'z' is a state with no rows"):
        read(plain)


def test_a_time_column_gives_a_model_for_each_step():
    table = """period,state,action,next_state,probability,reward,terminated
1,100,sell,100,1,3,yes
1,100,wait,120,0.5,0,no
1,100,wait,80,0.5,0,no
2,120,sell,120,1,10,yes
2,80,sell,80,1,-2,yes
2,80,wait,80,1,0,no
"""
    mdp = read(table, discount=1.0)
    assert (mdp.horizon, mdp.state_names) == (2, [80, 100, 120])
    assert dp.solve(mdp).value == 5
    with pytest.raises(ValueError, match="2 time steps, but horizon is 3"):
        read(table, horizon=3)


def test_one_of_two_models_must_be_chosen():
    table = text([["idoutcome", *HEADER], [0, 0, 0, 0, 1, 2], [1, 0, 0, 0, 1, 3]])
    with pytest.raises(ValueError, match="holds 2 models"):
        read(table)
    assert values(table, model=1) == pytest.approx([30])


ONE = "state;action;next_state;probability;reward\n0;0;0;1;1.250\n"


@pytest.mark.parametrize(
    ("content", "options", "value"),
    [
        (ONE, {"decimal": "."}, 12.5),
        (ONE, {"decimal": ","}, 12500),
        (ONE.replace(";", ","), {}, 12.5),
        (ONE.replace("1;1.250", "4;−1"), {"normalize": True}, -10),
        (ONE.replace("reward", "Gewinn"), {"decimal": ".", "columns": {"reward": "gewinn"}}, 12.5),
        (ONE.replace(";", ",").encode("utf-16"), {"encoding": "utf-16"}, 12.5),
    ],
)
def test_options_settle_what_the_file_leaves_open(content, options, value):
    assert values(content, **options) == pytest.approx([value])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (text([HEADER]), "no rows"),
        (text(riverswim()), "no header row"),
        (MACHINE.replace("probability", "odds"), "no column for probability"),
        (MACHINE.replace("reward", "gain"), "no column for reward"),
        (MACHINE.replace("reward", "reward,Reward"), "two columns"),
        (MACHINE.replace("reward", "reward,cost"), "both reward and cost"),
        (ONE, "row 2, column reward: '1.250' may have a decimal or a thousands mark"),
        (MACHINE.replace("-150.25", "-150,25"), "row 4: there are more cells"),
        ("Title\n" + MACHINE.replace("-150.25", "1,2,3"), "row 5: there are more cells"),
        (MACHINE.replace("-150.25", '"-150,25"'), "row 4.*is not a number"),
        (MACHINE.replace("-2400", "#DIV/0!"), "row 5, column reward: '#DIV/0!' is not a number"),
        (MACHINE.replace("-2400", ""), "row 5, column reward: the cell is empty"),
        (MACHINE.replace("-2400", "inf"), "row 5.*infinite"),
        (MACHINE.replace("0.25,", "nan,"), "row 3, column probability"),
        (MACHINE.replace("0.25,", "-0.25,"), "row 3.*state 'new', action 'run'"),
        (MACHINE.replace("0.25,", "0.2,"), r"'new', action 'run' sum to 0.95, not 1 \(row 2, 3\)"),
        (MACHINE + "worn,repair,new,1,-2400\n", "sum to 2"),
        (MACHINE + "Total,,,3,-49.25\n", "row 6, column action: the cell is empty"),
        (MACHINE.replace("worn,repair", "Worn,repair"), "row 5.*'Worn' is nearly the state 'worn'"),
        (MACHINE.replace("worn,repair", '"worn,repair'), "row 5.*never closed"),
        (MACHINE.replace("worn", "usé").encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_faulty_file_gets_its_cause(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_file_past_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setenv("DYNPG_MAX_GB", "1e-6")
    with pytest.raises(ValueError, match="Reading m.csv needs .* GB"):
        read(RIVER)
