"""`rollick import`, and the agents that learn from its files."""

import io
import uuid

import gymnasium
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import rollick
from policies.table import Column
from rollick.demos import file, fitting, table_file
from rollick.demos.importing import import_table
from rollick.tools.export import export
from tests.helpers import ROOT, assert_same, cli, train

CLEAN = """\
day,shop,stock,season,order,price,profit,closed,can_wait,can_buy,can_sell
2026-01-02,a,1.5,winter,sell,2.5,3,0,1,1,1
2026-01-01,a,0.5,winter,buy,1.25,-1,0,1,1,0
2026-01-01,b,7,summer,sell,3,0.5,0,1,0,1
2026-01-03,a,0,summer,buy,2,0,1,1,1,0
2026-01-02,b,6,summer,sell,1,2,0,1,1,1
"""
COLUMNS = {"observation": "stock,season", "action": "order,price", "reward": "profit"}
COLUMNS |= {"episode": "shop", "terminated": "closed", "time": "day", "mask": "can_*"}
COLUMNS |= {"categories": None, "continuous": None, "propensity": None}


def imported(folder, text, name="table.csv", **options):
    folder.mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        parquet.write_table(csv.read_csv(io.BytesIO(text.encode())), folder / name)
    else:
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    options = {"decimal_comma": False} | COLUMNS | options
    return import_table(str(folder / name), str(folder / "data"), **options)


def rows_in(folder):
    env_spec = file.read(folder / "data")[0]
    return env_spec.table, fitting.load(str(folder / "data"), env_spec)["group_0"]


WITH_CHANCES = """\
day,shop,stock,order,price,profit,chance
2,a,1,sell,2.5,3,0.25
1,b,7,sell,3,0,1
1,a,0,buy,1.25,-1,1e-9
"""
BY_CHANCE = {"observation": "stock", "action": "order", "propensity": "chance"}
BY_CHANCE |= {"mask": None, "terminated": None, "ends": "terminated"}


def test_propensities_stay_with_their_steps(tmp_path):
    assert "Propensities: from 1e-09 to 1." in imported(tmp_path, WITH_CHANCES, **BY_CHANCE)
    _, rows = rows_in(tmp_path)
    assert rows.propensity[rows.live].tolist() == [1e-9, 0.25, 1]
    assert rows.reward[rows.live].tolist() == [-1, 3, 0]


@pytest.mark.parametrize(
    ("chance", "options", "message"),
    [
        ("25", {}, "[Rr]ow 2.*chance.*as 0.25 for 25%"),
        ("0", {}, "[Rr]ow 2.*chance.*above 0"),
        ("", {}, "[Rr]ow 2.*chance.*is empty"),
        ("0.25", {"action": "order,price"}, "`price` is a continuous action"),
        ("0.25", {"observation": "stock,chance"}, "cannot see it before it acts"),
        ("0.25", {"propensity": "profit"}, "an action or the reward"),
    ],
)
def test_what_is_no_propensity_is_refused(chance, options, message, tmp_path):
    with pytest.raises(rollick.UsageError, match=message):
        imported(tmp_path, WITH_CHANCES.replace("0.25", chance), **BY_CHANCE | options)


def test_rows_become_sorted_episodes(tmp_path):
    said = "\n".join(imported(tmp_path, CLEAN))
    assert "5 steps in 2 episodes" in said and "order: buy, sell, wait" in said
    assert "1 episodes terminated, and 1 were cut" in said and "price: from 1 to 3" in said
    table, rows = rows_in(tmp_path)
    assert table.mask == ("can_buy", "can_sell", "can_wait")
    assert rows.obs["observation['numbers']"].ravel().tolist() == [0.5, 1.5, 0, 0, 7, 6, 6]
    assert rows.obs["observation['categories']"].ravel().tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert rows.discrete[rows.live].ravel().tolist() == [0, 1, 0, 1, 1]
    assert rows.continuous[rows.live].ravel().tolist() == [-0.75, 0.5, 0, 1, -1]
    assert rows.reward[rows.live].tolist() == [-1, 3, 0, 0.5, 2]
    assert rows.mask[0].tolist() == [1, 0, 1] and rows.terminated.nonzero()[0] == [2]
    assert rows.followed.tolist() == [1, 1, 1, 0, 1, 0, 0]


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Shops, 2026\n\n" + CLEAN,
    "title with a mark": "\ufeffshop;;;\n" + CLEAN.replace(",", ";"),
    "blank rows": CLEAN.replace("\n2026-01-03", "\n\n,,,,,,,,,,\n2026-01-03") + "\n\n",
    "spaces and quotes": CLEAN.replace(",", " , ").replace(" , 7 , ", ',"7",'),
    "minus signs": CLEAN.replace(",-1,", ",\N{MINUS SIGN}1,"),
    "dates with slashes": CLEAN.replace("2026-01-", "2026/01/"),
    "flags as letters": CLEAN.replace("0,1,1,1,0", "0,t,Y,y,f"),
    "an id's accent": CLEAN.replace(",b,", ",\u00e9,", 1).replace(",b,", ",e\u0301,"),
    "letter case": CLEAN.replace("summer,buy", "SUMMER,Buy").replace(
        "0,1,1,1,0", "0,TRUE,yes,1,No"
    ),
}


@pytest.mark.parametrize("how", [*SAVED, "parquet", "small blocks"])
def test_a_file_as_people_save_it_gives_the_clean_result(how, tmp_path, monkeypatch):
    imported(tmp_path / "clean", CLEAN)
    if how == "small blocks":
        monkeypatch.setattr(table_file, "BLOCK_BYTES", 100)
    name = "table.parquet" if how == "parquet" else "table.csv"
    imported(tmp_path / "saved", SAVED.get(how, CLEAN), name, observation="STOCK, Season")
    (table, rows), (clean_table, clean_rows) = (rows_in(tmp_path / k) for k in ("saved", "clean"))
    assert table == clean_table
    assert_same(rows, clean_rows)


def test_an_accent_is_one_category_however_it_is_encoded(tmp_path):
    composed, apart = "\u00e9t\u00e9", "e\u0301te\u0301"
    imported(tmp_path, CLEAN.replace("summer", composed, 1).replace("summer", apart))
    season = rows_in(tmp_path)[0].observation[1]
    assert season.values == (composed, "winter") and season.index(apart) == 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace(",7,", ",seven,"), {}, "row 4, column `stock` has 'seven'"),
        ("Title\n" + CLEAN.replace("\n2026-01-01,b,7", "\n\n2026-01-01,b,"), {}, "row 6.*is empty"),
        (CLEAN.replace(",7,", ",nan,"), {}, "row 4, column `stock` has 'nan'"),
        (CLEAN.replace(",7,", ",1e60,"), {}, "row 4, column `stock`"),
        (CLEAN.replace(",7,", ',"7,5",'), {}, "row 4.*--decimal-comma"),
        (CLEAN.replace(",", ";").replace(";7;", ";7,5;"), {}, "both points and commas"),
        (CLEAN.replace(",7,", ",7,5,"), {}, "Row #4"),
        (CLEAN + "  \n", {}, "Row #7.*one value"),
        (CLEAN.replace("7,summer", "7,"), {}, "row 4, column `season` is empty"),
        (CLEAN.replace("2026-01-03", "03/01/2026"), {}, "row 5, column `day`"),
        (CLEAN.replace("-1,0,1,1,0", "-1,0,1,0,1"), {}, "row 3, column `can_buy` forbids"),
        (CLEAN.replace("-1,0,", "-1,1,"), {}, "row 3, column `closed` ends an episode"),
        (CLEAN.replace("-1,0,", "-1,2,"), {}, "row 3, column `closed` has '2'"),
        (CLEAN.replace("can_buy", "can_get"), {}, "Name each column of --mask"),
        (CLEAN.replace("winter", "hiver é").encode("latin-1"), {}, "UTF-8"),
        (CLEAN.splitlines()[0] + "\n", {}, "no row|Empty"),
        ("", {}, "is empty"),
        (CLEAN, {"episode": "shops"}, "nearest is `shop`"),
        (CLEAN, {"observation": "s*,p*"}, "`price` is in both"),
        (CLEAN, {"terminated": None}, "Say how the episodes end"),
        (CLEAN, {"ends": "cut"}, "Give one of them"),
        (CLEAN, {"episode": None}, "row 2, column `closed` says that an episode goes on"),
        (CLEAN, {"episode": None, "terminated": None, "ends": "cut"}, "each row is an episode"),
        (CLEAN.replace("02,b,", "02,B,"), {}, "row 6, column `shop` has 'B'.* has 'b'"),
        (CLEAN.replace("03,a", "02,a"), {}, "row 5, column `day` repeats the time of row 2"),
        (CLEAN.replace("01-03", "02-30"), {}, "row 5, column `day` has '2026-02-30'"),
        (CLEAN.replace("01-03", "01-03T10:00Z"), {}, "row 5, column `day`.*all with a zone"),
        (CLEAN.replace(",b,", ",NULL,"), {}, "row 4, column `shop`.*Give the id"),
        (CLEAN.replace(",b,", ",1.23457E+17,"), {}, "row 4, column `shop`.*lost its last digits"),
        (CLEAN.replace("02,b,", "02,\uff42,"), {}, "row 6, column `shop`.*spell them alike"),
        (CLEAN.replace(",7,", ",,"), {}, r"`stock` is empty. Give a finite number\.$"),
        (CLEAN.replace(",-1,", ",(1),"), {}, r"`profit`.*no unit or separator\.$"),
        (CLEAN, {"reward": "p*"}, "--reward takes one column"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(text, options, message, tmp_path):
    with pytest.raises(rollick.UsageError, match=message):
        imported(tmp_path, text, **options)
    assert not (tmp_path / "data").exists()


def small(folder, rows, delimiter=",", **options):
    """Imports the columns x, a and r, and e and t if the rows have them."""
    lines = [delimiter.join(map(str, row)) for row in ["xaret"[: len(rows[0])], *rows]]
    columns = dict.fromkeys(COLUMNS) | {"observation": "x", "action": "a", "reward": "r"}
    imported(folder, "\n".join(lines), **columns | options)
    return rows_in(folder)


def test_how_episodes_end_is_never_guessed(tmp_path):
    paid_last = [(t, 0, t, e) for e in range(3) for t in range(2)]
    rows = small(tmp_path / "a", paid_last, episode="e", ends="terminated")[1]
    assert rows.reward[rows.followed].sum() == rows.terminated.sum() == 3
    rows = small(tmp_path / "b", paid_last)[1]
    assert rows.first.sum() == rows.terminated.sum() == rows.followed.sum() == 6
    small(tmp_path / "c", paid_last, episode="e", ends="cut")
    small(tmp_path / "d", [(0, 0, 1, max(e, 1)) for e in range(20)], episode="e", ends="cut")
    for name, message in ("c", "Every reward .* cannot be learned"), ("d", "Only 1 of the 20"):
        with pytest.raises(rollick.UsageError, match=message):
            train(tmp_path / "run", "cql", None, data=str(tmp_path / name / "data"))


def test_joined_logs_are_refused_and_interleaved_ones_are_not(tmp_path):
    log = [(0, 0, 1, e, t) for e in range(3) for t in range(2)]
    options = {"episode": "e", "ends": "terminated"}
    for rows, time in (log * 2, "t"), (sorted(log * 2), "t"), (log * 2, None):
        with pytest.raises(rollick.UsageError, match="If two logs were joined"):
            small(tmp_path, rows, time=time, **options)
    by_time = sorted(log, key=lambda row: row[4])
    assert small(tmp_path / "a", by_time, **options)[1].first.sum() == 3
    same_second = [(0, 0, 1, e, 1700000000 + t // 2) for t in range(4) for e in range(3)]
    assert small(tmp_path / "b", same_second, time="t", **options)[1].first.sum() == 3
    elapsed = [(k, 0, 1, e, t) for e in range(3) for k, t in enumerate([0, 0, 3, 4, 4])]
    seen = small(tmp_path / "c", elapsed, time="t", **options)[1].obs["observation"]
    assert seen.ravel().tolist() == [0, 1, 2, 3, 4, 4] * 3


@pytest.mark.parametrize(
    ("delimiter", "x", "r", "read"),
    [
        (";", "1.200", "0,5", "If the point separates thousands"),
        (";", "1.200", "1", "If the point separates thousands"),
        (";", "1.200", "0.5", 1.2),
        (";", "1,200", "0,5", 1.2),
        (";", "1,200", "0.5", "If the comma separates thousands"),
        (",", "1.200", "1", 1.2),
        (",", '"1,250"', "1", "If the comma separates thousands"),
        (",", "1700000030", "1", 1700000030),
        (",", str(2**53 + 1), "1", "If it is an id"),
    ],
)
def test_a_number_has_one_meaning_or_is_refused(delimiter, x, r, read, tmp_path):
    rows = [(x, 0, r), (950, 1, 1)]
    if isinstance(read, str):
        with pytest.raises(rollick.UsageError, match=f"row 2, column `x`.*{read}"):
            small(tmp_path, rows, delimiter)
    else:
        found = small(tmp_path, rows, delimiter)[1].obs["observation"][0, 0]
        assert found.item() == pytest.approx(read, abs=1e-6)


@pytest.mark.parametrize(
    "form", ["${}.50", "{},50 €", "{}%", "{} 200", "{},250.50", "{} kg", "$.{}5"]
)
def test_amounts_are_not_taken_for_categories(form, tmp_path):
    rows = [(f'"{form.format(k)}"', 0, 1) for k in (1, 2)] + [("N/A", 0, 1)]
    with pytest.raises(rollick.UsageError, match=r"row 2, column `x`.*Save amounts as plain"):
        small(tmp_path, rows)
    assert len(small(tmp_path / "a", rows, categories="x")[0].observation[0].values) == 3
    assert len(small(tmp_path / "b", [*rows, ("none", 0, 1)])[0].observation[0].values) == 4


@pytest.mark.parametrize("form", ["{}ms", "{}.5 km/h", "{}°C", "20{:02}-01-01"])
def test_many_measurements_are_not_taken_for_categories(form, tmp_path):
    rows = [(form.format(k), 0, 1) for k in range(33)]
    with pytest.raises(rollick.UsageError, match=r"row 2, column `x`.*Save amounts as plain"):
        small(tmp_path, rows)
    assert len(small(tmp_path / "a", rows[1:])[0].observation[0].values) == 32
    assert len(small(tmp_path / "b", rows, categories="x")[0].observation[0].values) == 33


def test_a_reward_may_be_true_or_false(tmp_path):
    rows = small(tmp_path, [(0, 0, "True"), (0, 0, "False")])[1]
    assert rows.reward[rows.live].tolist() == [1, 0]


def test_codes_do_not_lose_their_zeros(tmp_path):
    rows = [(0, "1", 1, "1"), (0, "01", 1, "01")]
    with pytest.raises(rollick.UsageError, match=r"row 3, column `a`.*--categories.*--continuous"):
        small(tmp_path, rows)
    table, steps = small(tmp_path, rows, categories="a", episode="e", ends="terminated")
    assert table.action[0].values == ("01", "1") and steps.first.sum() == 2


def test_a_label_is_found_as_pandas_reads_it(tmp_path):
    region = small(tmp_path, [("EU", 0, 1), ("NA", 0, 1)])[0].observation[0]
    assert list(map(region.index, pd.read_csv(tmp_path / "table.csv")["x"])) == [0, 1]
    assert list(map(Column("x", ("0.1", "0.2")).index, pd.Series([0.2], dtype="float32"))) == [1]
    for values in ("EU", "US"), ("NA", "None"):
        with pytest.raises(rollick.UsageError, match="has no nan"):
            Column("x", values).index(float("nan"))


def test_parquet_types_are_read_or_named(tmp_path):
    def read(**columns):
        parquet.write_table(pa.table({"x": [1], "a": [1], "r": [1], "e": [1]} | columns), path)
        return import_table(str(path), str(tmp_path / "data"), False, "terminated", **options)

    path, options = tmp_path / "t.parquet", dict.fromkeys(COLUMNS)
    options |= {"observation": "x", "action": "a", "reward": "r", "episode": "e"}
    with pytest.raises(rollick.UsageError, match="`x` holds durations"):
        read(x=pa.array([1], pa.duration("s")))
    with pytest.raises(rollick.UsageError, match="lost its last digits"):
        read(e=[1e17])
    assert "Observed numbers: x." in read(x=pa.array(["1"], pa.string_view()))


def test_many_whole_numbers_as_the_action_are_asked_about(tmp_path):
    cents = [(0, 100 + k, 1) for k in range(33)]
    with pytest.raises(rollick.UsageError, match=r"--continuous.*--categories"):
        small(tmp_path, cents)
    assert small(tmp_path / "a", cents[1:])[0].action[0].values == tuple(range(101, 133))
    assert small(tmp_path / "b", cents, categories="a")[0].action[0].values[:2] == (100, 101)
    assert small(tmp_path / "c", cents, continuous="a")[1].continuous.shape[1] == 1


def test_ids_and_labels_stay_what_they_are(tmp_path):
    ids, keys = [2**53 + 1, 2**53 + 2], [uuid.UUID(int=k) for k in (255, 1)]
    as_uuid = pa.array([key.bytes for key in keys], pa.uuid())
    columns = {"x": ids, "x_key": as_uuid, "x_size": ["1.0", "2.0"], "x_code": ["007", "0.50"]}
    parquet.write_table(pa.table(columns | {"a": ids, "r": [1, 1]}), tmp_path / "t.parquet")
    options = dict.fromkeys(COLUMNS) | {"observation": "x*", "action": "a", "reward": "r"}
    options |= {"categories": "x*", "episode": "x_key", "ends": "terminated"}
    import_table(str(tmp_path / "t.parquet"), data := str(tmp_path / "data"), False, **options)
    train(tmp_path / "run", "bc", None, 64, data=data, lr=0.05)
    frame = pd.DataFrame({"x": ids, "x_key": keys, "x_size": [1.0, 2.0], "x_code": [7, 0.5]})
    agent = rollick.load(tmp_path / "run")
    assert agent.act_batch(frame.set_axis([5, 9]))[0] == [{"a": one} for one in ids]
    assert agent.act({name: column[1] for name, column in columns.items()})[0] == {"a": ids[1]}


@pytest.mark.parametrize("algo", ["bc", "cql"])
def test_the_answer_is_a_combination_that_was_logged(algo, tmp_path):
    logged = ["van,north"] * 4 + ["bike,east", "bike,west"] * 3
    text = "\n".join(["x,by,to,r", *(f"0,{one},1" for one in logged)])
    options = dict.fromkeys(COLUMNS) | {"observation": "x", "action": "by,to", "reward": "r"}
    imported(tmp_path, text, **options)
    train(tmp_path / "run", algo, None, 100, data=str(tmp_path / "data"), lr=0.02)
    assert ",".join(rollick.load(tmp_path / "run").act({"x": 0})[0].values()) in logged
    if algo == "bc":
        answers, _, extras = rollick.load(tmp_path / "run").act_batch([[0]] * 2000, greedy=False)
        is_same = (np.array(answers) == answers[0]).all(1)
        assert np.exp(extras["log_prob"][0]) == pytest.approx(is_same.mean(), abs=0.04)


def test_the_agent_speaks_in_the_tables_columns_and_values(tmp_path):
    imported(tmp_path, CLEAN)
    train(tmp_path / "run", "bc", None, 400, data=str(tmp_path / "data"), lr=0.02)
    agent = rollick.load(tmp_path / "run")
    row = {"Season": "WINTER", "stock": 1.5, "can_buy": 1, "can_sell": True, "can_wait": "yes"}
    answer, _ = agent.act(row)
    assert answer == {"order": "sell", "price": pytest.approx(2.5, abs=0.1)}
    assert agent.act([1.5, "winter"], mask=[1, 1, 1])[0].tolist() == list(answer.values())
    assert agent.act(row | {"can_sell": 0.0, "can_buy": False})[0]["order"] == "wait"
    assert agent.act(row | {"can_sell": "0.0", "can_buy": " No"})[0]["order"] == "wait"
    for wrong, message in (
        (row | {"can_sell": float("nan")}, "`can_sell` has nan. Give 1 or 0"),
        (row | {"can_sell": "x"}, "`can_sell` has 'x'"),
        ({"season": "winter", "stock": 1, "can_sell": 0}, "lacks the column `can_buy`"),
        (row | {"Season": "fall"}, "one of: summer, winter"),
        (row | {"stock": "many"}, "`stock` needs a finite number"),
        ({"season": "winter", "stok": 1}, "lacks the column `stock`"),
        ({"season": "winter", "stock": 1}, "can_buy, can_sell, can_wait"),
    ):
        with pytest.raises(rollick.UsageError, match=message):
            agent.act(wrong)
    assert export(tmp_path / "run", tmp_path / "shop.onnx")


@pytest.mark.parametrize(("name", "algo"), [("CartPole-v1", "dqn"), ("Pendulum-v1", "td3")])
def test_a_table_of_an_environment_meets_it_again(name, algo, tmp_path):
    env, lines = gymnasium.make(name, max_episode_steps=8), []
    env.action_space.seed(0)
    for episode in range(3):
        obs = env.reset(seed=episode)[0]
        for _ in range(8):
            action = env.action_space.sample() * (1 if algo == "dqn" else 0.25)
            lines.append([*obs, np.ravel(action)[0], 1, episode])
            obs = env.step(action)[0]
    header = ",".join([*(f"x_{at}" for at in range(len(obs))), "a", "r", "e"])
    np.savetxt(tmp_path / "t.csv", lines, delimiter=",", header=header, comments="")
    options = "--observation", "x_*", "--action", "a", "--reward", "r", "--episode", "e"
    options += "--ends", "cut"
    data = str(tmp_path / "data")
    assert "3 were cut" in cli("import", tmp_path / "t.csv", *options, "--out", data).stdout

    _, learner = rollick.build(algo, name, {"data": data})
    rows, spec = learner.update.data.demos["group_0"], learner.model.env_spec.spec_of(None)
    actions = spec.decode(rows.continuous[rows.live], rows.discrete[rows.live])
    np.testing.assert_allclose(np.ravel(actions), np.array(lines)[:, -3], atol=1e-6)

    train(tmp_path / "run", "offline_iql", None, 5, data=data)
    agent, obs = rollick.load(tmp_path / "run"), env.reset(seed=0)[0]
    assert agent.act(obs)[0].shape == (1,)
    settings = {"env_args.max_episode_steps": 8}
    assert rollick.evaluate(tmp_path / "run", 1, env=name, settings=settings)["lengths"] == [8]


@pytest.mark.parametrize("version", range(2, file.VERSION + 1))
def test_a_stored_table_reads_as_a_new_one(version, tmp_path):
    imported(tmp_path, CLEAN)
    (table, rows), stored = rows_in(tmp_path), str(ROOT / f"tests/data/table-{version}.msgpack")
    env_spec = fitting.spaces_of(stored)
    assert env_spec.table == table
    assert_same(fitting.load(stored, env_spec)["group_0"], rows)
